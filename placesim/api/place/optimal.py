"""The pipeline that every command uses, in which the policy 'optimal' is a search."""

from placesim.config.request import Request
from placesim.lowering.placement import OPTIMAL
from placesim.pipeline import Pipeline, Run


class SearchingPipeline(Pipeline):
    """A pipeline that searches for the placement of a request whose policy is 'optimal'."""

    _searched: Run | None = None

    def run(self, request: Request, *, may_fold: bool = True) -> Run:
        """Take a request for one chip through every stage. A search's run is never folded."""
        if request.policy != OPTIMAL:
            return super().run(request, may_fold=may_fold)
        from placesim.api.place.single_chip import run_optimal

        if self._searched is None or self._searched.request != request:
            self._searched = run_optimal(request, self)
        return self._searched
