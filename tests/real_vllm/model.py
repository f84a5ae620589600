"""A deterministic model in which every KV row and token depends on all the rows it attends to."""

VOCABULARY_SIZE = 1024
BLOCK_SIZE = 4
GRAMMAR_MODULUS = 4


def compute_row(token, earlier_rows, window):
    """`window` is the sliding window in tokens, or None for full attention."""
    return hash(
        (token, len(earlier_rows), *(earlier_rows[1 - window :] if window else earlier_rows))
    )


def get_allowed_tokens(output_tokens):
    """The grammar: a token's residue is determined by all earlier output tokens."""
    residue = (sum(output_tokens) + len(output_tokens)) % GRAMMAR_MODULUS
    return range(residue, VOCABULARY_SIZE, GRAMMAR_MODULUS)


def sample_token(last_rows, allowed_tokens=range(VOCABULARY_SIZE)):
    return allowed_tokens[hash(tuple(last_rows)) % len(allowed_tokens)]


def compute_rows(tokens, window=None):
    rows = []
    for token in tokens:
        rows.append(compute_row(token, rows, window))
    return rows


def generate_tokens(prompt, token_count, windows, is_structured):
    """The reference output, computed without a scheduler or a KV pool."""
    groups = [compute_rows(prompt, window) for window in windows]
    output = []
    for _ in range(token_count):
        allowed_tokens = get_allowed_tokens(output) if is_structured else range(VOCABULARY_SIZE)
        output.append(sample_token([rows[-1] for rows in groups], allowed_tokens))
        for rows, window in zip(groups, windows, strict=True):
            rows.append(compute_row(output[-1], rows, window))
    return output
