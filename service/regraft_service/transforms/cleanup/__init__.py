"""The exact passes that `optimize` is made of, and the GTT transforms that run one of them."""
