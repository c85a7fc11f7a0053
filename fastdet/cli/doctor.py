"""`fastdet doctor`."""

from collections.abc import Iterable

import typer

from fastdet.cli import flags


def doctor(device: flags.Device = "auto") -> None:
    """Show versions and devices, and check the GPU or the kernels. The status is 1 if one fails."""
    from fastdet.cli.console import Reporter, print_result

    def show(lines: Iterable[str]) -> None:
        for line in lines:
            print_result(f"{line}\n")

    with Reporter():
        import os

        from fastdet.doctor import machine
        from fastdet.doctor.kernels import kernel_checks
        from fastdet.inference.placement import explain, find_device, placement_for
        from fastdet.inference.verdicts import Route, verdict_on

        show([*machine.installed(), ""])
        chosen, healthy = find_device(device), True
        if chosen.type == "cuda":
            verdict = verdict_on(chosen, afresh=True)
            healthy = verdict.route == Route.GRAPHS
            show([f"The trial of {chosen}:", verdict.log])
            show([] if healthy else [explain(verdict, chosen)])
            show(machine.what_runs(placement_for(Route(verdict.route), chosen)))
        else:
            show([*machine.what_runs(placement_for(Route.CPU, chosen)), ""])
            interpreted = os.environ.get("TRITON_INTERPRET") == "1"
            if not interpreted:
                show(["Triton does not run here, so the portable kernels are only run and timed:"])
            for name, line, passed in kernel_checks(chosen, interpreted):
                show([f"  {name:19}{line}"])
                healthy &= passed
    raise typer.Exit(0 if healthy else 1)
