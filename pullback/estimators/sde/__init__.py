"""Stochastic differential equations. `pullback.estimators` exports the public names."""
