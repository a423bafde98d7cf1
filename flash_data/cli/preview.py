"""`flash-data preview`: a picture of a config's first batch."""

from __future__ import annotations

import argparse

from flash_data.cli.config import load_config
from flash_data.cli.opening import assume_task
from flash_data.cli.report import Report, progress


def run(args: argparse.Namespace) -> Report:
    with progress(args, "Loading the config", 2, "steps") as bar:
        config = load_config(args)
        stage = config.stages(args.stage)[0]
        if not assume_task(config, stage):
            config.view.options["task"] = list
            config.notes.append("No Task was named and the samples differ in shape, so they are not stacked.")
        bar.set_description("Drawing a batch")
        bar.update()
        args.output.parent.mkdir(parents=True, exist_ok=True)
        image = config.data.show_batch(stage, model=config.model, path=args.output)
    data = {"stage": stage, "output": str(args.output), "size": list(image.size), "notes": config.notes}
    return Report(data, [*config.notes, f"Drew the first {stage} batch in {args.output}"])
