import pickle

from riffle.engine.executors.base import Executor
from riffle.engine.executors.worker import explain


class InThisProcess(Executor):
    """Runs units one after another, where a test's patches reach them. A worker is not always forked."""

    def _run(self, work, progress, failures):
        for index, task in enumerate(work.tasks):
            try:
                yield index, pickle.loads(pickle.dumps(task.run))(lambda size: None)
            except OSError as error:
                return failures.add(index, explain(task.label, error))

    def stop_workers(self):
        pass
