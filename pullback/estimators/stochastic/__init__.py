"""Costs that depend on samples. `pullback.estimators` exports what is public."""
