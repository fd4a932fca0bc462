"""The paged KV cache: which slots a token gets, and writing to them."""
