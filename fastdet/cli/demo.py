"""`fastdet demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fastdet.cli import flags


def demo(
    out: Annotated[Path, Option(help="Where to leave the files.")] = Path("fastdet-demo"),
    device: flags.Device = "auto",
) -> None:
    """Find QR codes and ArUco markers in a video, with the bundled model. It needs no network."""
    from fastdet.cli.console import Reporter, print_result

    with Reporter() as reporter:
        import fastdet
        from fastdet.cli.run import Request, run_detection
        from fastdet.demo.clip import write_clip
        from fastdet.doctor.machine import kernels_name
        from fastdet.files import naming
        from fastdet.report.build import ReportOptions, build_report
        from fastdet.report.selection import Selection
        from fastdet.store.saved_results import SavedResults

        reporter.say("Making a video, and compiling the kernels if this is their first run")
        detector, clip = fastdet.load("markers", device=device), out / "markers.mp4"
        write_clip(clip)
        for ending in ".jsonl", ".drawn.mp4":  # Or a second demo would have no work to time.
            with naming(out):
                Path(f"{clip}{ending}").unlink(missing_ok=True)
        next(detector.video(clip, end=1.5))  # Compiling, tuning and recording are not timed.
        request = Request(
            sources=[str(clip)], model={"model": "markers"}, devices=[device],
            out=out, draw=True, overwrite=True,
        )  # fmt: skip
        frames, seconds = run_detection(request, reporter, detector)
        everything = Selection(SavedResults(out, reporter.fail))
        build_report(everything, out / "report", ReportOptions(), reporter)
        print_result(
            f"Annotated video: {clip}.drawn.mp4\nDetections:      {clip}.jsonl\n"
            f"{frames / seconds:,.0f} frames/s with drawing and encoding, "
            f"in {detector.precision} on {detector.device}, "
            f"with {kernels_name(detector.backend, detector.device)} kernels\n"
            f"Open the report: {(out / 'report' / 'index.html').resolve().as_uri()}\n"
        )
