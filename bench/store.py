"""A folder's results.json, which holds the raw figures, and its log.txt."""

import json
import threading
from itertools import count

FORMAT = 1
PASSED, SKIPPED, NOT_REACHED = "passed", "skipped", "not reached"
FAILED, CRASHED, HUNG = "failed", "crashed", "hung"
HARDWARE = ("gpu", "cpu", "threads")


def read(path):
    """`runs` describes each command that added to the file. `rows` is by pytest's node id."""
    try:
        results = json.loads(path.read_bytes())
        if results["format"] == FORMAT:
            return results
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path}: cannot read it as benchmark results: {error!r}") from error
    raise SystemExit(f"{path}: expected format {FORMAT}, got {results['format']}")


def is_test(row_id):
    """Other rows stand for a whole file or stage that did not start."""
    return "::" in row_id


class Store:
    """Saves at each change, and is safe to call from several threads."""

    def __init__(self, folder, run):
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.log_path = folder / "results.json", folder / "log.txt"
        self.run, self._lock = run, threading.Lock()
        earlier = self._comparable_results()
        self._runs, self.rows = [*earlier.get("runs", ()), run], earlier.get("rows", {})

    def _comparable_results(self):
        """Figures of other hardware or other code are moved aside, so that no ratio mixes them."""
        if not self.path.exists():
            return {}
        results = read(self.path)
        last = results["runs"][-1]
        changed = [key for key in (*HARDWARE, "source") if last[key] != self.run[key]]
        if not changed:
            return results
        names = (self.path.with_stem(f"results-{number}") for number in count(1))
        aside = self.path.rename(next(path for path in names if not path.exists()))
        print(f"Moved the earlier results to {aside}, for a change in: {', '.join(changed)}")
        return {}

    def begin(self, stage):
        """Forget why the stage or its files did not start last time."""
        self.rows = {
            row_id: row
            for row_id, row in self.rows.items()
            if is_test(row_id) or row["stage"] != stage
        }

    def expect(self, stage, contenders):
        """List rows before they run, so that the file names them however the run ends."""
        with self._lock:
            for row_id, contender in contenders.items():
                row = {"stage": stage, "contender": contender, "outcome": NOT_REACHED}
                self.rows.setdefault(row_id, row)
        self.save()

    def put(self, stage, row_id, outcome, **details):
        with self._lock:
            contender = self.rows.get(row_id, {}).get("contender", "")
            row = {"stage": stage, "contender": contender, "outcome": outcome}
            self.rows[row_id] = row | {key: value for key, value in details.items() if value}
        self.save()

    def log(self, text):
        with self.log_path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(text, file=file)

    def save(self):
        """One line for each run and row, which keeps the diffs of a committed file readable."""
        with self._lock:
            runs = ",\n".join(map(json.dumps, self._runs))
            rows = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in self.rows.items())
            unfinished = self.path.with_suffix(".tmp")
            text = f'{{"format": {FORMAT},\n"runs": [\n{runs}\n],\n"rows": {{\n{rows}\n}}}}\n'
            unfinished.write_text(text)
            unfinished.replace(self.path)
