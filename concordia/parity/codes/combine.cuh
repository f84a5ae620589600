// The operand types of a program (see programs.py). gpu.py defines SHARDS, ROWS, CELL,
// LANES and REDUCTION_POLYNOMIAL before this, and adds `program` and an entry point after it.
//
// A thread takes the same vector of every cell in one stripe. It reads each once, keeps its sums
// in registers and writes each result once, so the kernel's traffic is minimal.

using Offset = unsigned long long;

struct Shards {
  unsigned char *start[SHARDS];
};

// Elements of GF(256), four to a lane. All coefficients are known here, so there are no tables.
struct alignas(4 * LANES) Vector {
  unsigned lanes[LANES];

  __device__ void operator^=(const Vector &other) {
    for (int i = 0; i < LANES; i++) lanes[i] ^= other.lanes[i];
  }

  __device__ Vector multiply_by_two() const {
    Vector result;
    for (int i = 0; i < LANES; i++) {
      const unsigned top = lanes[i] & 0x80808080;
      result.lanes[i] = (lanes[i] ^ top) << 1 ^ (top >> 7) * REDUCTION_POLYNOMIAL;
    }
    return result;
  }
};

// For the bytes after the last whole vector, and for unaligned shards.
struct Byte {
  unsigned char value;

  __device__ void operator^=(Byte other) { value ^= other.value; }

  __device__ Byte multiply_by_two() const {
    return {static_cast<unsigned char>(value << 1 ^ (value >> 7) * REDUCTION_POLYNOMIAL)};
  }
};

template <class Word>
struct Cells {
  const Shards &shards;
  Offset offset;

  // `column` counts the bytes of a shard's first row, through all its stripes.
  __device__ Cells(const Shards &shards, Offset column)
      : shards(shards), offset(column + column / CELL * CELL * (ROWS - 1)) {}

  __device__ Word &operator()(int shard, int row) const {
    return *reinterpret_cast<Word *>(shards.start[shard] + offset + row * CELL);
  }
};
