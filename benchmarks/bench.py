"""regraft through a server on loopback, beside GTT and Grappler called in process: `make bench`."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.insert(1, str(Path(__file__).parents[1] / "tests"))

import batches
import matmul
import models
import peers
import proof
import psutil
from scaling import Scaling

import regraft
import tuning
from support.servers import Server, serve

SWAP = "rename_op(old_op_name=AddV2, new_op_name=Add)"
RACES = [
    ("encoder", SWAP, False),
    ("encoder", "optimize", False),
    ("resnet50", "optimize", False),
    ("100k_nodes", "optimize", False),
    ("encoder", "optimize", True),
    ("100k_nodes", "optimize", True),
]
SECTIONS = ("races", "inference", "overhead", "scaling", "proof", "batches", "matmul", "tuning")


@dataclass
class Bench:
    server: Server
    client: regraft.Client
    folder: Path
    rounds: int

    def model(self, name: str) -> Path:
        path = self.folder / (name if name in models.SAVED_MODELS else f"{name}.pb")
        if not path.exists():
            peers.apart(models.build, name, path)
        return path

    def result(self, name: str, maker: str) -> Path:
        return self.folder / f"{name}.by-{maker}.pb"

    def job(self, name: str, pipeline: str, validate: bool, maker: str = "regraft") -> None:
        result = self.client.transform(
            self.model(name), pipeline, inputs=["x"], outputs=["Identity"], validate=validate
        )
        result.save(self.result(name, maker))
        assert result.report.verdict == ("equivalent" if validate else "unverified"), result.report

    def timed(self, work: Callable[[], Any]) -> float:
        time.sleep(0.5)  # A server that is not under load has its next worker waiting.
        return peers.seconds(work)

    def races(self) -> None:
        print("File to file, against the faster peer, which validates nothing")
        theirs: dict[tuple[str, str], dict[str, float]] = {}
        for name, pipeline, validate in RACES:
            rivals = [peers.gtt, peers.grappler] if pipeline == "optimize" else [peers.gtt]
            times = theirs[name, pipeline] = theirs.get((name, pipeline)) or {
                rival.__name__: statistics.median(
                    peers.apart(
                        rival, self.model(name), pipeline, self.result(name, rival.__name__)
                    )
                    for _ in range(self.rounds)
                )
                for rival in rivals
            }
            job = partial(self.job, name, pipeline, validate)
            ours, peer = (
                statistics.median(self.timed(job) for _ in range(self.rounds)),
                min(times, key=times.__getitem__),
            )
            growth = self.growth(job) / self.model(name).stat().st_size
            label = f"{name}, {pipeline.partition('(')[0]}{', validated' * validate}"
            print(
                f"  {label:30} {times[peer] / ours:4.1f}x {peer} ({ours:.2f} s against "
                f"{times[peer]:.2f} s), growth {growth:.2f}x the model"
            )
        self.repeated(min(theirs["encoder", "optimize"].values()))

    def repeated(self, peer: float) -> None:
        with regraft.local(2) as storing:
            job = partial(replace(self, client=storing).job, "encoder", "optimize", True)
            job()
            ours = statistics.median(self.timed(job) for _ in range(self.rounds))
        print(f"  {'encoder, validated again':30} {peer / ours:4.1f}x ({ours:.2f} s)")

    def growth(self, work: Callable[[], Any]) -> int:
        """The peak rise in the private memory of the server and its workers."""
        time.sleep(0.5)
        peak = start = self.server.private_memory()
        thread = threading.Thread(target=work)
        thread.start()
        while thread.is_alive():
            peak = max(peak, self.server.private_memory())
            time.sleep(0.02)
        return peak - start

    def inference(self) -> None:
        print("Each optimized model under stock TensorFlow: time to first inference, then latency")
        for name in ("encoder", "resnet50"):
            makers = {maker: self.result(name, maker) for maker in ("regraft", "gtt", "grappler")}
            paths = {"original": self.model(name), **makers}
            for maker, (first, later) in zip(paths, peers.inference(paths.values()), strict=True):
                low, middle, high = (1000 * q for q in statistics.quantiles(later))
                print(
                    f"  {name:9} {maker:9} {first:6.2f} s {middle:6.1f} ms "
                    f"(quartiles {low:.0f} and {high:.0f})"
                )

    def overhead(self) -> None:
        tiny = partial(self.job, "tiny", "optimize", True)
        floor = peers.apart(peers.two_runs_and_a_fork, self.model("tiny"))
        ours = statistics.median(self.timed(tiny) for _ in range(9))
        print(
            f"A tiny validated request: {ours / floor:.1f}x two runs and a fork "
            f"({1000 * ours:.0f} ms against {1000 * floor:.0f} ms)"
        )
        for name in ("tiny", "encoder"):
            words = [
                sys.executable,
                "-m",
                "regraft",
                "transform",
                self.model(name),
                "-o",
                self.result(name, "cli"),
                "-t",
                SWAP,
                "--no-validate",
                "--server",
                self.server.address,
            ]
            client, peak = (
                psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
                0,
            )
            while client.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, client.memory_info().rss)
                time.sleep(0.01)
            print(f"The client's peak memory for {name}: {peak / 1e6:.0f} MB")
        with regraft.local(1, max_store=0) as one:
            turns = [[self.throughput(c) for c in (one, self.client)] for _ in range(self.rounds)]
        rates = [statistics.median(side) for side in zip(*turns, strict=True)]
        print(
            f"Two workers against one: {rates[1] / rates[0]:.2f}x ({rates[1]:.2f} against "
            f"{rates[0]:.2f} jobs a second)"
        )

    def throughput(self, client: regraft.Client, jobs: int = 16) -> float:
        work = partial(client.transform, pipeline="optimize", validate=False)
        paths = [self.model("10k_nodes")] * jobs
        with ThreadPoolExecutor(4) as pool:
            return jobs / self.timed(lambda: list(pool.map(work, paths)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SECTIONS,
        default=SECTIONS,
        help="inference needs races to have run",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", default=["*"], help="globs of the jobs for scaling")
    parser.add_argument(
        "--tune",
        nargs=3,
        action="append",
        metavar=("SAVED_MODEL", "SAMPLES.npz", "TOLERANCE"),
        help="a model for the tuning section, in place of those with random weights; may repeat",
    )
    parser.add_argument(
        "--folder", type=Path, default=Path("out/bench"), help="where models are kept"
    )
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        # With no store, no round gains from the one before it.
        serve(Path(scratch), "--workers=2", "--max-store=0") as server,
        regraft.Client(server.address) as client,
    ):
        bench = Bench(server, client, args.folder, args.rounds)
        for section in args.only:
            if section == "scaling":
                Scaling(client, bench.model, Path(scratch)).run(args.jobs, args.rounds)
            elif section == "proof":
                proof.run(bench.model, args.rounds)
            elif section == "batches":
                batches.run(client, bench.model("tiny"), Path(scratch), args.rounds)
            elif section == "matmul":
                peers.apart(matmul.run)
            elif section == "tuning":
                tuning.run(client, args.tune, args.folder)
            else:
                getattr(bench, section)()


if __name__ == "__main__":
    main()
