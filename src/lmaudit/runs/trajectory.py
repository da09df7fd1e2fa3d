"""The directory of one training trajectory: a result for each budget, and the checkpoint to resume from.

runs/KEY/steps-400/      a result
runs/KEY/steps-1000/     another result of the same trajectory
runs/KEY/resume-1000/    weights, optimizer and every evaluation so far
runs/KEY/replay-400/     a result that was retrained for its checkpoint, and has different bits
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lmaudit.errors import UserError
from lmaudit.lm.history import AVERAGE, BEST, HISTORY, STATE, History, derive_budget_curve, read_history
from lmaudit.runs.integrity import RECORD, build_damage_error
from lmaudit.runs.record import RunRecord, read_record
from lmaudit.specs import ProtocolSpec
from lmaudit.store import CHECKSUMS, discard, is_intact, remove, write_atomically, write_checksums


@dataclass(frozen=True)
class ResumePoint:
    directory: Path
    history: History = field(compare=False)

    @property
    def step(self) -> int:
        return self.history[-1].step


@dataclass(frozen=True)
class Trajectory:
    directory: Path

    def get_result_directory(self, protocol: ProtocolSpec) -> Path:
        """Return `steps-N`, or `replay-N` if it exists and `protocol.also_steps` contains N."""
        replay = self.get_replay_directory(protocol)
        if protocol.steps in protocol.also_steps and replay.exists():
            return replay
        return replay.with_name(replay.name.replace("replay", "steps"))

    def get_replay_directory(self, protocol: ProtocolSpec) -> Path:
        patience = f"-patience-{protocol.patience}" if protocol.patience else ""
        return self.directory / f"replay-{protocol.steps}{patience}"

    def read_result(self, protocol: ProtocolSpec) -> RunRecord | None:
        directory = self.get_result_directory(protocol)
        if not (directory / RECORD).exists():
            return None
        record = read_record(directory)
        stored = (record.key, record.spec.protocol.steps, record.spec.protocol.patience)
        expected = (self.directory.name, protocol.steps, protocol.patience)
        if stored != expected:
            raise build_damage_error(
                directory, RECORD, f"its (key, steps, patience) is {stored}, not {expected}"
            )
        return record

    def read_results(self) -> list[RunRecord]:
        return [read_record(path.parent) for path in sorted(self.directory.glob(f"steps-*/{RECORD}"))]

    def read_resume_points(self) -> list[ResumePoint]:
        """Return the checkpoints, latest first. A second exists only during a shorter budget's replay."""
        points = []
        for directory in self._list_resume_directories().values():
            try:
                verify_resume(directory, HISTORY)
                points.append(ResumePoint(directory, read_history(directory)))
            except UserError, FileNotFoundError:
                if directory.exists():
                    raise
                # The job that is training has just replaced it.
                return self.read_resume_points()
        return points

    def find_start_point(self, protocol: ProtocolSpec) -> ResumePoint | None:
        """Return the latest checkpoint before `protocol`'s last step, allowing for early stopping."""
        points = self.read_resume_points()
        curves = (derive_budget_curve(point.history, protocol) for point in points)
        end = min((curve[-1].step for curve in curves if curve), default=protocol.steps)
        return next((point for point in points if point.step < end), None)

    def save_checkpoint(self, history: History, write_files: Callable[[Path], None]) -> ResumePoint:
        """Write a checkpoint with `write_files`, and only then discard those of earlier steps."""
        saved = ResumePoint(self.directory / f"resume-{history[-1].step}", history)
        with write_atomically(saved.directory) as temporary_path:
            temporary_path.mkdir()
            write_files(temporary_path)
            write_checksums(temporary_path)
        for step, directory in self._list_resume_directories().items():
            if step < saved.step:
                discard(directory)
        return saved

    def discard_replay_checkpoints(self) -> None:
        for directory in list(self._list_resume_directories().values())[1:]:
            discard(directory)

    def remove_temporary_files(self) -> None:
        """Remove the partial writes of killed jobs. The caller must hold the trajectory's lock."""
        for path in self.directory.glob(".*.partial"):
            remove(path)

    def _list_resume_directories(self) -> dict[int, Path]:
        numbered = ((path.name.removeprefix("resume-"), path) for path in self.directory.glob("resume-*"))
        return dict(sorted(((int(step), path) for step, path in numbered if step.isdigit()), reverse=True))


def verify_resume(directory: Path, *names: str) -> None:
    """Verify the checksums of the files `names` in the checkpoint `directory`; by default, of all."""
    if not is_intact(directory, names):
        candidates = names or (HISTORY, STATE, AVERAGE, BEST)
        damaged_names = [name for name in candidates if not is_intact(directory, [name])]
        raise UserError(
            f"The checkpoint {directory} is damaged: {', '.join(damaged_names) or 'a file'} does not match "
            f"{CHECKSUMS}. Restore it, or delete that directory to train again from step 0. Finished results "
            "are not affected."
        )
