from pathlib import Path

import pytest

from tests.support.ranks import run_ranks

CONFIGS = Path(__file__).parents[2] / "configs"
QUIET = [
    "--trainer.enable_progress_bar=false",
    "--trainer.enable_model_summary=false",
    "--trainer.accelerator=cpu",
]


def fit(example, *options):
    import importlib

    cli = importlib.import_module(f"examples.{example}").main(
        ["fit", f"--config={CONFIGS / example}.yaml", *QUIET, *options]
    )
    return {name: value.item() for name, value in cli.trainer.callback_metrics.items()}


def fit_on(ranks, example, *options):
    if ranks == 1:
        return fit(example, *options)
    results = run_ranks(
        fit, ranks, example, f"--trainer.devices={ranks}", "--trainer.strategy=ddp", *options, timeout=230
    )
    return results[0]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])


def test_steps_and_sources_are_filled_in_from_yaml(tmp_path):
    from jsonargparse import ArgumentParser

    import flash_data as fd
    from tests.events.files import write_classes

    write_classes(tmp_path / "digits", 4)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(fd.DataModule, "data")
    config = """
    data:
      num_workers: 0
      train:
        class_path: flash_data.events.Sliced
        init_args:
          source:
            class_path: flash_data.events.Recordings
            init_args: {path: digits, sensor_size: [40, 30, 2]}
          slicer:
            class_path: flash_data.events.SliceAtTimePoints
            init_args: {start_tw: [0], end_tw: [90000]}
          metadata_path: index
      task:
        class_path: flash_data.events.Classification
        init_args:
          representation: {class_path: flash_data.events.ToFrame, init_args: {n_time_bins: 3}}
          transform: {class_path: flash_data.events.Denoise, init_args: {filter_time: 10000}}
          augment_events:
            - {class_path: flash_data.events.RandomCrop, init_args: {target_size: [20, 10]}}
            - {class_path: flash_data.events.DropEvent, init_args: {p: [0, 0.1]}}
    """
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    module = instantiate(parser.parse_string(config)).data
    module.setup("fit")
    assert next(iter(module.train_dataloader()))[0].shape == (4, 3, 2, 10, 20)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_classifier_learns_nmnist(real_data, ranks):
    folder = real_data / "events" / "nmnist"
    assert (
        fit_on(ranks, "nmnist", f"--data.train={folder}/Train", f"--data.val={folder}/Test")["val_accuracy"]
        > 0.8
    )


@pytest.mark.slow
def test_the_classifier_learns_its_simulated_digits():
    assert fit("nmnist")["val_accuracy"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_detector_finds_the_shapes(ranks):
    assert fit_on(ranks, "event_detection")["val_recall"] > 0.7


@pytest.mark.slow
def test_the_recurrent_model_beats_itself_without_memory():
    remembering, forgetting = (
        fit_on(2, "event_sequences", f"--model.remembers={remembers}")["val_accuracy"]
        for remembers in (True, False)
    )
    print(f"Accuracy: {remembering:.3f} with the state carried on, {forgetting:.3f} with it reset.")
    assert remembering > 0.9 and forgetting < 0.5
