"""The store, the models being served, and admission to them."""
