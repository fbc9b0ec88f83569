"""What people read: tables, plots and the HTML report."""

from netslim.report.candidates import plot_candidates
from netslim.report.comparison import Comparison, compare
from netslim.report.snippet import snippet

__all__ = ["Comparison", "compare", "plot_candidates", "snippet"]
