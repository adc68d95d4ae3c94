"""The statement IR: values, their order as functions, and how dialects print and run them."""
