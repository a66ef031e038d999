"""The pipeline that every command uses, which also runs jobs, systems and searches."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from placesim.config.narrowing import narrow
from placesim.config.request import Request, settings_of
from placesim.config.setup import Setup
from placesim.cost.anchoring import Estimate
from placesim.cost.timing import Timing
from placesim.errors import located
from placesim.gc_paused import gc_paused
from placesim.ir import Graph
from placesim.lowering.placement import OPTIMAL
from placesim.pipeline import Pipeline, Run


class SearchingPipeline(Pipeline):
    """A pipeline that searches for the placement of a request whose policy is 'optimal'.

    It runs each model of a job once, however often the job calls it. On a system it places the
    ops over the chips, so a request that may be one rank's must go through `narrow` first.
    """

    _searched: Run | None = None

    def run(self, request: Request, *, may_fold: bool = True) -> Run:
        """Take a request through every stage. A search's run, or a system's, is never folded."""
        if request.is_multi_device:
            from placesim.api.place.multi_device import run_multi_device

            with gc_paused():
                return run_multi_device(request, self)
        if request.graph.job:
            return self._run_job(request, may_fold)
        if request.policy != OPTIMAL:
            return super().run(request, may_fold=may_fold)
        from placesim.api.place.single_chip import run_optimal

        if self._searched is None or self._searched.request != request:
            self._searched = run_optimal(request, self)
        return self._searched

    def set_up(self, request: Request) -> Setup:
        """Return the request's chip, with the settings that are for all of its models."""
        if request.graph.job:
            from placesim.config.jobs import list_shared_overrides

            request = replace(request, overrides=list_shared_overrides(request))
        return super().set_up(request)

    def _anchor_to_base(self, base: Request, setup: Setup, modelled: Timing) -> Estimate:
        if (base := narrow(base)).is_multi_device:
            from placesim.api.place.multi_device import check_flags

            check_flags(base)
        return super()._anchor_to_base(base, setup, modelled)

    @cached_property
    def _by_model(self) -> dict[str, "SearchingPipeline"]:
        """A pipeline for each model of a job, so that none pushes another out of the cache."""
        return defaultdict(SearchingPipeline)

    def _run_job(self, request: Request, may_fold: bool) -> Run:
        from placesim.config.jobs import split_request
        from placesim.results.job_run import JobRun

        whole = self.bind_sizes(request)
        assert whole.job
        self.set_up(request)
        members, runs = whole.job.members, []
        owners = [each.owner for each in members]
        with located(whole.name):
            requests = split_request(request, members, self._port_model)
        for member, own in zip(members, requests, strict=True):
            # The buffers that a file's functions share are known by their names.
            settings = {"may_fold": may_fold and owners.count(member.owner) == 1}
            pipeline, key = self._by_model[member.graph.name], repr((settings_of(own), settings))
            runs.append(
                pipeline._stage(pipeline._run_model, own.graph, key=key, own=own, **settings)
            )
        return JobRun.of(request, whole, runs, self)

    def _run_model(self, _: Graph, own: Request, may_fold: bool) -> Run:
        return self.run(own, may_fold=may_fold)

    def _port_model(self, request: Request) -> Graph:
        return self._by_model[request.graph.name].port(request)
