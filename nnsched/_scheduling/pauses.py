"""Which processes are paused: those whose job has no cores, and those whose errand would disturb an urgent job.

A job is *urgent* if it has high priority, or medium priority and a deadline. While one runs on a CPU or a GPU, errands
that can wait get only the cores that are left over. They have one account together, so that they do not starve.
"""

from nnsched._options import Priority
from nnsched._scheduling import events
from nnsched._scheduling.accounts import STARVED, Account, Level
from nnsched._scheduling.books import Books
from nnsched._scheduling.budget import Budget
from nnsched._scheduling.job import PAUSED


class Pauses:
    def __init__(self, books: Books, cores: int) -> None:
        self.errands: dict[int, events.ErrandStarted] = {}
        self._books, self._cores = books, cores
        self._paused: set[int] = set()
        # No job is paused for an errand, so it is one more thread among those on the cores.
        level = Level(Budget(1), Priority.LOW, is_timed=False)
        self.account = Account(level, books.guards[None], 0, is_compiling=True, weight=1 / (cores + 1))

    def add_errand(self, errand: events.ErrandStarted) -> None:
        self.errands[errand.errand] = errand

    def remove_errand(self, errand: int) -> None:
        self._books.workers_to_signal[self.errands.pop(errand).process] = None

    def forget(self, process: int) -> None:
        """The process has gone, and is not to be resumed."""
        self._paused.discard(process)

    def spare_cores(self) -> int:
        """The cores left beside urgent jobs. If none is busy, those are on GPUs, and need one to launch kernels."""
        return max(0, self._cores - max(1, self._books.busy_cores))

    def update(self, now: float) -> tuple[list[events.Command], list[events.Command]]:
        """The commands that pause, and those that resume."""
        books, jobs = self._books, self._books.workers.jobs
        wanted = {process: process in jobs and jobs[process].state is PAUSED for process in books.workers_to_signal}
        books.workers_to_signal.clear()
        if self.errands or self.account.waiting or self.account.running:
            wanted |= self._for_errands(now)
        pauses: list[events.Command] = []
        resumptions: list[events.Command] = []
        for process, is_paused in wanted.items():
            if is_paused and process not in self._paused:
                self._paused.add(process)
                pauses.append(events.Pause(process))
            elif process in self._paused and not is_paused:
                self._paused.remove(process)
                resumptions.append(events.Resume(process))
        return pauses, resumptions

    def _for_errands(self, now: float) -> dict[int, bool]:
        """Whether each process that has an errand is to be paused.

        That overrides the state of its job, or the errand could starve with a job that is paused.
        """
        books, account, jobs = self._books, self.account, self._books.workers.jobs
        processes = {each.process: False for each in self.errands.values()}
        # The latest first, since an earlier one may be waiting for it.
        patient = dict.fromkeys(each.process for each in reversed(self.errands.values()) if each.can_wait)
        patient = {process: None for process in patient if not (process in jobs and jobs[process].is_urgent)}
        may_run = len(patient)
        if books.urgent_jobs and account.precedence != STARVED:
            may_run = min(may_run, self.spare_cores())
        waiting, running = int(may_run < len(patient)), int(may_run > 0)
        account.change(now, waiting - account.waiting, running - account.running, 1)
        return processes | dict.fromkeys(list(patient)[may_run:], True)
