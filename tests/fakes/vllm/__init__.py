"""A small engine with the classes of vLLM that its adapter uses.

Each token is a hash of the request's earlier tokens as the KV cache holds them, so a retry that
used damaged or discarded memory would change the output. Asynchronous scheduling keeps two steps in
flight.
"""
