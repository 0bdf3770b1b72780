"""Zero-sum games between two measures: the `players`, the rounds of the `oracle`, and a maximum's `terms`."""

from mfldkit._finish.games.oracle import DoubleOracle, Payoff
from mfldkit._finish.games.players import Strategy
from mfldkit._finish.games.terms import against_terms

__all__ = ["DoubleOracle", "Payoff", "Strategy", "against_terms"]
