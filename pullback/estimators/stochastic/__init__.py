"""Costs that depend on samples."""

from ._antithetic import ARM, DisARM
from ._audit import audit
from ._baselines import MovingAverage
from ._check import check_estimator
from ._distributions import distribution_parameters
from ._enumerate import Enumerate
from ._estimate import Estimate
from ._estimator import Draw, Estimator
from ._graph import StochasticGraph
from ._gumbel import GumbelRao, GumbelSoftmax, ReinMax, StraightThrough
from ._has_path import has_path
from ._magic_box import magic_box
from ._measure_valued import MeasureValued
from ._pathwise import Pathwise
from ._relax import REBAR, RELAX
from ._score_function import ScoreFunction
from ._site import Site
from ._unordered_set import UnorderedSet

__all__ = [
    "ARM",
    "REBAR",
    "RELAX",
    "DisARM",
    "Draw",
    "Enumerate",
    "Estimate",
    "Estimator",
    "GumbelRao",
    "GumbelSoftmax",
    "MeasureValued",
    "MovingAverage",
    "Pathwise",
    "ReinMax",
    "ScoreFunction",
    "Site",
    "StochasticGraph",
    "StraightThrough",
    "UnorderedSet",
    "audit",
    "check_estimator",
    "distribution_parameters",
    "has_path",
    "magic_box",
]
