"""Packs documents from JSON Lines into batches of 512 tokens, for a tiny causal language model on 2 ranks.

    python examples/packed_text.py fit --config configs/packed_text.yaml

It needs `pip install transformers`. The tokens are bytes, so that nothing has to be downloaded.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from transformers import DataCollatorWithFlattening, LlamaConfig, LlamaForCausalLM

import flash_data as fd

FOLDER = Path("data/text")
LONGEST = 256
WORDS = (["the", "a", "one"], ["robot", "camera", "gripper"], ["sees", "lifts", "drops"], ["cubes", "cups"])


def write_documents(path: Path, count: int, seed: int) -> None:
    rng = random.Random(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for _ in range(count):
            sentences = (" ".join(map(rng.choice, WORDS)) for _ in range(1 + int(rng.lognormvariate(0.5, 1))))
            print(json.dumps({"text": ". ".join(sentences)}), file=file)


def tokenise(document: dict[str, Any]) -> dict[str, Any]:
    """With a real tokeniser: `tokenizer(document["text"], truncation=True, max_length=LONGEST)`."""
    return {"input_ids": list(document["text"].encode())[:LONGEST]}


def count_tokens(document: dict[str, Any]) -> int:
    return len(document["input_ids"])


class LanguageModel(pl.LightningModule):
    """A Llama of one layer.

    Args:
        width: The size of its hidden state.
        lr: The learning rate.
    """

    def __init__(self, width: int = 64, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=1,
            num_attention_heads=2,
            use_cache=False,  # with a cache, attention would not stop where `position_ids` start again
        )
        self.net = LlamaForCausalLM(config)
        self.collate_fn = DataCollatorWithFlattening()

    def loss_and_tokens(self, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The sum over the tokens that are predicted, and their number."""
        loss = self.net(**batch, num_items_in_batch=1).loss
        return loss, (batch["labels"][:, 1:] != -100).sum()

    def training_step(self, batch: Any) -> torch.Tensor:
        loss, tokens = self.loss_and_tokens(batch)
        # DDP averages the ranks' gradients, so each divides by the mean of their tokens.
        return loss / self.all_gather(tokens).float().mean()

    def validation_step(self, batch: Any) -> None:
        loss, tokens = self.loss_and_tokens(batch)
        self.log("val_loss", loss / tokens, batch_size=int(tokens), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        for seed, (stage, count) in enumerate({"train": 600, "val": 100}.items()):
            path = Path(str(self.config[self.subcommand].data[stage]))
            if path.parent == FOLDER and not path.exists():
                write_documents(path, count, seed)

    def after_fit(self) -> None:
        if "val_loss" in self.trainer.callback_metrics:
            loss = self.trainer.callback_metrics["val_loss"]
            self.trainer.print(f"Validation loss: {loss:.2f} for each token (guessing gives 5.55)")


def main(args: list[str] | None = None) -> LightningCLI:
    return CLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the config's `examples.` class path
    main()
