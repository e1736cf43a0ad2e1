"""A Flower app: its ServerApp decides what is sent and merged, and this mode answers its requests."""

import math
from collections.abc import Sequence

from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.modes.base import Mode, Round, ServerContext, Transfer
from lowtide_coordinator.modes.flower.arrays import as_model
from lowtide_coordinator.modes.flower.exchange import exchange
from lowtide_coordinator.modes.flower.requests import Answer, AppRequest
from lowtide_coordinator.modes.flower.round_summary import RoundSummary
from lowtide_coordinator.modes.flower.server_app import ServerApp
from lowtide_coordinator.rounds.budget import Budget
from lowtide_coordinator.rounds.failures import count_failure
from lowtide_coordinator.rounds.scoring import Scorekeeper
from lowtide_coordinator.storage.flags import first_few
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_core.errors import Failed, require
from lowtide_core.flower.host.channel import DONE, END_ROUND, NODES, WAITING
from lowtide_core.flower.messages import FIRST_NODE_ID
from lowtide_core.runtime.coroutines import Coroutine, compute

_APP_ENDED = "the app ended"
_OWN_SAMPLING = "Leave out selection.strategy to let the app choose."
_MORE_ROUNDS = "Set rounds to its total, and its own number of rounds in flower.config."
_OVERRUN = "The app goes on past the run's {} round(s)"


class FlowerApp(Mode):
    """The strategy says which devices the app can reach in a round. They stay awake until that round ends."""

    keeps_scratch = False

    def __init__(self, context: ServerContext) -> None:
        super().__init__(context)
        self._is_done = self._has_begun = self._has_overrun = False

    @classmethod
    def settings(cls, resolved: ResolvedExperiment) -> bytes:
        require(resolved.experiment.flower.app, "The mode flower needs an app. Give its folder as the experiment.")
        return b""

    @classmethod
    def notes(cls, resolved: ResolvedExperiment) -> list[str]:
        notes = ["Where no meter reads it, the energy of each of the app's messages is modelled from its CPU time."]
        if not resolved.strategy.needs_app:
            notes.append("Lowtide chose each round's devices, and any evaluation on clients is on those alone.")
        if not resolved.policy.real_devices:
            notes.append("The app's global random generators are seeded, so any noise from them gives no privacy.")
        return notes

    @property
    def ended(self) -> str:
        return _APP_ENDED * self._is_done

    def step(self) -> Coroutine[RoundRecord | None]:
        context, progress = self.context, self.context.progress
        if (round := (yield from context.selector.open_round(_Budget(self)))) is None:
            return None
        app, summary = (yield from self._app()), RoundSummary(context, round)
        context.selector.release_others(but=round.selected)
        while (request := (yield from compute(lambda: app.request(round.number)))).kind not in (END_ROUND, DONE):
            if request.kind == WAITING:
                count = len(progress.selected or ())
                context.machine.notify(f"The app waits for more than the round's {count} nodes, for a minute at most.")
            else:
                summary.add(request, (yield from self._answer(app, request, round)))
        context.ledger.record_server(round.number, "ServerApp", self.resolved.server_cpu(app.take_cpu_s()))
        model = yield from compute(lambda: as_model(zip(request.names, request.blobs, strict=True)))
        context.model.replace(model)
        self._is_done = request.kind == DONE
        if self._is_done and not summary.addressed:
            if not round.number:
                raise Failed("The ServerApp ended without sending a message to any node.")
            progress.ended, progress.unsaved = _APP_ENDED, True
            return None
        if not self._is_done:
            context.selector.release_others()
        record = summary.record(request, model)
        count_failure(context, summary.participants, summary.succeeded)
        progress.failure = progress.failure or Scorekeeper(self.resolved, progress).missing_metric_error()
        return record

    def transfers(self, round: Round) -> list[Transfer]:
        return []  # only the app knows

    def _app(self) -> Coroutine[ServerApp]:
        assert self.context.app is not None
        if not self._has_begun:
            self._has_begun = True
            yield from compute(self.context.app.rewind)
        return self.context.app

    def _answer(self, app: ServerApp, request: AppRequest, round: Round) -> Coroutine[Answer]:
        """A replay's interrupted round leaves no trace, so only a live run has answers from before a restart."""
        stored = (yield from compute(lambda: app.stored(request))) if self.resolved.policy.real_time else None
        if stored is not None:
            answer = stored
        elif request.kind == NODES:
            answer = Answer(tuple(FIRST_NODE_ID + index for index in (yield from self._nodes(request.at_least))))
        else:
            self._check(request, round)
            yield from compute(app.on_caught_up)
            answer = Answer(deliveries=(yield from exchange(self.context, request)))
        yield from compute(lambda: app.answer(request, answer))
        return answer

    def _nodes(self, at_least: int) -> Coroutine[Sequence[int]]:
        context, size = self.context, self.resolved.experiment.fleet.devices
        while len(selected := context.progress.selected or ()) < at_least:
            waits = f"The app waits for {at_least} nodes or more"
            if not self.resolved.strategy.needs_app:
                raise Failed(
                    f"{waits}, and Lowtide chose {len(selected)}. It must work with the nodes that get_node_ids gives. "
                    f"Lower its minimum, or raise selection.per_round. {_OWN_SAMPLING}"
                )
            if at_least > size:
                raise Failed(f"{waits}, and the fleet has {size}. Raise fleet.devices, or lower the app's minimum.")
            context.machine.notify(f"{waits}, and {len(selected)} are available.")
            if not (yield from context.selector.select_latecomers()):
                raise Failed(
                    f"{waits}, and round {context.progress.round + 1} has {len(selected)}. The others are outside "
                    "their hours, have spent their share of the battery, or cannot take part. Lengthen clock.round, "
                    "widen their hours (fleet.window_hours, or `lowtide enroll --hours`), raise fleet.battery_share, "
                    "or lower the app's minimum."
                )
        return selected

    def _check(self, request: AppRequest, round: Round) -> None:
        overrun, chosen = _OVERRUN.format(self.resolved.config.rounds), set(round.selected)
        if self.resolved.strategy.needs_app:
            if request.overruns and not self._has_overrun:
                self._has_overrun = True
                self.context.machine.notify(f"{overrun}, so the rest counts in the last. {_MORE_ROUNDS}")
        elif request.overruns:
            raise Failed(f"{overrun}, for which Lowtide has chosen devices. {_MORE_ROUNDS}")
        elif others := [str(message.node) for message in request.messages if message.device_index not in chosen]:
            raise Failed(
                f"In round {round.number + 1} the app addresses node(s) {first_few(others, len(others))}, which "
                f"{self.resolved.experiment.selection.strategy} did not choose. For Lowtide to choose, the app must "
                f"take its nodes anew in each round, from grid.get_node_ids() or Flower's samplers. {_OWN_SAMPLING}"
            )


class _Budget(Budget):
    """An app's next round is taken to emit what its earlier ones did on average. Its first is always run."""

    def round_grams(self, round: Round, probed: Sequence[int]) -> float:
        return self._context.progress.grams / (round.number or math.inf)


MODE = FlowerApp
