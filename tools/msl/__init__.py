"""Reading, translating and linting Metal source. Needs neither MLX nor a compiler to import."""
