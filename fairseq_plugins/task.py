"""`--task specdec`: translation, with a Spec-Drafter to train or a drafter to decode with."""

import logging
from argparse import ArgumentParser
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional
from weakref import WeakKeyDictionary

import torch
from fairseq.data import BaseWrapperDataset
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from fairseq.utils import split_paths
from omegaconf import II
from torch.nn.utils.rnn import pad_sequence

from fairseq_plugins.architectures import ARCHITECTURES
from fairseq_plugins.attached_model import ARCHITECTURE as ATTACHED
from fairseq_plugins.attached_model import FairseqAttachedDrafter
from fairseq_plugins.criterion import AnchoredCriterion, GlancingCriterion
from fairseq_plugins.flags import check_generation_flags, described, with_sampling
from fairseq_plugins.generator import SpeculativeGenerator, check_sizes_on_loading, take_over
from fairseq_plugins.model import FairseqSpecDrafter, task_dictionaries
from specdec.drafters.attached.teacher import Teacher
from specdec.engine.engine import Engine
from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.options import Options, flag
from specdec.training.distillation.corpora import DISTILLED_VALID
from specdec.training.distillation.folder import RECORD, open_teacher, stored_states
from specdec.training.distillation.states import StoredStates

logger = logging.getLogger(__name__)

# The task's flags that are refused when training a drafter.
_NOT_FOR_TRAINING = (
    "drafter",
    "beta",
    "tau",
    "lenience",
    "eval_bleu",
    "load_alignments",
    "num_batch_buckets",
)
_DRAFTERS = (FairseqSpecDrafter, FairseqAttachedDrafter)


@dataclass
class SpecDecConfig(TranslationConfig):
    # fairseq's flag parser understands `Optional`, but not `| None`.
    drafter: Optional[str] = described(
        None, "a Spec-Drafter, a smaller model, auto (default), copy, self or none"
    )
    block_size: Optional[int] = described(None, "tokens to draft in each pass")
    beta: Optional[int] = described(None, "lossy above 1: accept draft tokens in the top B")
    tau: Optional[float] = described(None, "and within T nats of the top one (default: 1)")
    lenience: Optional[float] = described(None, "with --sampling, lossy below 1: up to p/L a token")
    verifier: Optional[str] = described(None, "the model that an attached drafter is trained for")
    seed: int = II("common.seed")
    num_shards: int = II("dataset.num_shards")
    shard_id: int = II("dataset.shard_id")


@register_task("specdec", dataclass=SpecDecConfig)
class SpecDecTask(TranslationTask):
    cfg: SpecDecConfig

    def __init__(self, cfg: SpecDecConfig, src_dict: Any, tgt_dict: Any) -> None:
        super().__init__(cfg, src_dict, tgt_dict)
        named = {"block_size": cfg.block_size, "beta": cfg.beta, "tau": cfg.tau}
        self.options = Options.from_keywords(named)
        # Whether fairseq's model is a Spec-Drafter, to train or validate, and not a verifier.
        self.has_a_drafter = False
        # An attached drafter's verifier. The task holds it, so it is never optimized or saved.
        self.teacher: Teacher | None = None
        self._loaded: WeakKeyDictionary[Any, tuple[FairseqCheckpoint, Engine]] = WeakKeyDictionary()

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        parser.set_defaults(best_checkpoint_metric="tokens_per_pass")

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        if getattr(cfg, "arch", None) == ATTACHED:
            self._open_teacher()
        elif self.cfg.verifier:
            raise SpecDecError(f"--verifier is for training --arch {ATTACHED}")
        if from_checkpoint:
            with failing_as(f"the checkpoint does not fit {self.cfg.data}", ValueError):
                model = super().build_model(cfg, from_checkpoint)
            check_sizes_on_loading(model, task_dictionaries(self))
            self.has_a_drafter = isinstance(model, _DRAFTERS)
            return model
        if cfg.arch not in (architectures := [*ARCHITECTURES, ATTACHED]):
            raise SpecDecError(
                f"--task specdec trains drafters (--arch {', '.join(architectures)}); "
                "train a verifier with --task translation"
            )
        if refused := [name for name in _NOT_FOR_TRAINING if getattr(self.cfg, name)]:
            raise SpecDecError(f"{flag(refused[0])} has no use in training a drafter")
        self.has_a_drafter = True
        model = super().build_model(cfg)
        if isinstance(model, FairseqSpecDrafter):
            model.check_restored(cfg)
            model.start_from_verifier(cfg)
        return model

    def _open_teacher(self) -> None:
        if not self.cfg.verifier:
            raise SpecDecError(
                "an attached Spec-Drafter is trained with --verifier MODEL, and decodes as "
                "--drafter beside that model"
            )
        if self.cfg.truncate_source:
            raise SpecDecError("--truncate-source would change the states that the drafter reads")
        folder = Path(split_paths(self.cfg.data)[0])
        self.teacher = open_teacher(self.cfg.verifier, folder, task_dictionaries(self))

    def build_criterion(self, cfg: Any) -> Any:
        criterion = super().build_criterion(cfg)
        if bool(self.teacher) != isinstance(criterion, AnchoredCriterion):
            raise SpecDecError(f"--arch {ATTACHED} and --criterion anchored need each other")
        if self.has_a_drafter and not isinstance(criterion, GlancingCriterion | AnchoredCriterion):
            raise SpecDecError("a Spec-Drafter is trained with --criterion glancing")
        return criterion

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **rest: Any) -> None:
        stored = split
        if self.has_a_drafter and split == "valid":
            stored = self._split_with_the_verifiers_outputs()
        super().load_dataset(stored, epoch, combine, **rest)
        if self.teacher:
            pairs, folders = self.datasets.pop(stored), split_paths(self.cfg.data)
            # As in fairseq, training rotates through the folders, and other splits use the first.
            turn = (epoch - 1) % len(folders) if split == self.cfg.train_subset else 0
            states = stored_states(Path(folders[turn]), stored, len(pairs), self.teacher)
            self.datasets[split] = PairsWithStates(pairs, states)
        elif self.has_a_drafter:
            self.datasets[split] = PairsWithLengths(self.datasets.pop(stored))

    def _split_with_the_verifiers_outputs(self) -> str:
        folder = Path(split_paths(self.cfg.data)[0])
        if any(folder.glob(f"{DISTILLED_VALID}.*")):
            return DISTILLED_VALID
        if not (folder / RECORD).exists():
            logger.warning(
                "tokens_per_pass is that of decoding only if the targets in `valid` are the "
                "verifier's greedy outputs, as `specdec distill` makes them"
            )
        return "valid"

    def build_generator(
        self,
        models: list[Any],
        args: Any,
        seq_gen_cls: Any = None,
        extra_gen_cls_kwargs: Any = None,
        prefix_allowed_tokens_fn: Any = None,
    ) -> SpeculativeGenerator:
        if seq_gen_cls or prefix_allowed_tokens_fn:
            raise SpecDecError("--task specdec takes no other generator or token filter")
        if len(models) != 1:
            raise SpecDecError("--path takes one verifier: an ensemble needs --task translation")
        if isinstance(models[0], _DRAFTERS):
            raise SpecDecError(
                "--path names a Spec-Drafter, which cannot verify: pass it as --drafter, and the "
                "model that it drafts for as --path"
            )
        flags = check_generation_flags(args)
        options = with_sampling(self.options, flags, self.cfg.lenience, self.cfg.seed)
        if (self.cfg.num_shards, self.cfg.shard_id) != (1, 0):
            raise SpecDecError(
                "fairseq ignores --num-shards and --shard-id: "
                "pass --distributed-world-size and --distributed-rank"
            )
        if models[0] not in self._loaded:
            drafter, dictionaries = self.cfg.drafter or "auto", task_dictionaries(self)
            self._loaded[models[0]] = take_over(models[0], dictionaries, drafter, options)
        return SpeculativeGenerator(*self._loaded[models[0]], options, flags)


@dataclass
class AuthorsConfig(SpecDecConfig):
    noise: str = described("block_mask", "block_mask is the only one")


@register_task("translation_lev_modified", dataclass=AuthorsConfig)
class AuthorsTask(SpecDecTask):
    """The same task, under the SpecDec authors' name."""

    def __init__(self, cfg: AuthorsConfig, src_dict: Any, tgt_dict: Any) -> None:
        super().__init__(cfg, src_dict, tgt_dict)
        if cfg.noise != "block_mask":
            raise SpecDecError(f"--noise {cfg.noise} is not supported; a drafter needs block_mask")


class PairsWithLengths(BaseWrapperDataset):
    """Gives lengths, because fairseq's pad id may be a real token of the verifier's (T5's EOS)."""

    def collater(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        if not examples:
            return {}
        sources = [example["source"] for example in examples]
        targets = [example["target"] for example in examples]
        return {
            "id": torch.tensor([example["id"] for example in examples]),
            "nsentences": len(examples),
            "ntokens": sum(map(len, targets)),
            "source": torch.cat(sources),
            "source_lengths": [len(source) for source in sources],
            "target": pad_sequence(targets, batch_first=True),
            "target_lengths": torch.tensor([len(target) for target in targets]),
        }

    def filter_indices_by_size(self, indices: Any, max_sizes: Any) -> Any:
        return self.dataset.filter_indices_by_size(indices, max_sizes)

    def num_tokens_vec(self, indices: Any) -> Any:
        return self.dataset.num_tokens_vec(indices)


class PairsWithStates(PairsWithLengths):
    """Adds the verifier's stored states. If there are none, the criterion computes them."""

    def __init__(self, dataset: Any, states: StoredStates | None) -> None:
        super().__init__(dataset)
        self.states = states

    def collater(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        if not examples:
            return {}
        states = self.states and [
            self.states.read(int(each["id"]), len(each["source"]) + len(each["target"]))
            for each in examples
        ]
        return {
            "id": torch.tensor([example["id"] for example in examples]),
            "nsentences": len(examples),
            "ntokens": sum(len(example["target"]) for example in examples),
            "sources": [example["source"] for example in examples],
            "targets": [example["target"] for example in examples],
            "states": states,
        }
