"""`--task specdec`: translation, with a Spec-Drafter to train or a drafter to decode with."""

import logging
from argparse import ArgumentParser
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional
from weakref import WeakKeyDictionary

from fairseq.dataclass.configs import GenerationConfig
from fairseq.models import ARCH_MODEL_REGISTRY
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from fairseq.utils import split_paths
from omegaconf import II

from fairseq_plugins.attached_model import ARCHITECTURE as ATTACHED
from fairseq_plugins.attached_model import FairseqAttachedDrafter
from fairseq_plugins.blockwise_model import ARCHITECTURE as BLOCKWISE
from fairseq_plugins.blockwise_model import FairseqBlockwise
from fairseq_plugins.criterion import AnchoredCriterion, BlockwiseCriterion, IndependentCriterion
from fairseq_plugins.datasets import NumberedLines, PairsWithLengths, PairsWithStates
from fairseq_plugins.flags import (
    check_generation_flags,
    described,
    named_rule,
    unsupported,
    with_sampling,
    with_search,
)
from fairseq_plugins.generator import (
    BatchGenerator,
    DrafterGenerator,
    ReferenceScorer,
    SpeculativeGenerator,
)
from fairseq_plugins.model import (
    DrafterModel,
    FairseqSpecDrafter,
    check_restored_shapes,
    restored_checkpoint,
    task_dictionaries,
)
from fairseq_plugins.verifier import check_sizes_on_loading, take_over
from specdec.api import Generator
from specdec.drafters.attached.teacher import Teacher
from specdec.errors import SpecDecError, failing_as
from specdec.hardware import release_freed_memory
from specdec.loaders.fairseq.checkpoint import cannot_verify
from specdec.options import Options, flag
from specdec.training.distillation.corpora import DISTILLED_VALID
from specdec.training.distillation.folder import RECORD, open_for_data, stored_states, teacher_for

logger = logging.getLogger(__name__)

# The task's flags that act only where a verifier checks drafts.
_FOR_VERIFYING = ("drafter", "beta", "tau", "lenience", "acceptance")
_NOT_FOR_TRAINING = (*_FOR_VERIFYING, "eval_bleu", "load_alignments", "num_batch_buckets")
# The models that are trained on a frozen verifier's states, with their architecture and criterion.
_WITH_TEACHER: dict[type, tuple[str, str, type]] = {
    FairseqAttachedDrafter: (ATTACHED, "anchored", AnchoredCriterion),
    FairseqBlockwise: (BLOCKWISE, "blockwise", BlockwiseCriterion),
}
# On a CPU, batches of ever new shapes leave gaps in the heap, until no memory is left.
_UPDATES_A_RELEASE = 25


def _is_a(architecture: str | None, *models: type) -> bool:
    return issubclass(ARCH_MODEL_REGISTRY.get(architecture, object), models)


@dataclass
class SpecDecConfig(TranslationConfig):
    # fairseq's flag parser understands `Optional`, but not `| None`.
    drafter: Optional[str] = described(
        None, "a Spec-Drafter, a smaller model, auto (default), copy, self or none"
    )
    block_size: Optional[int] = described(None, "tokens to draft in each pass")
    beta: Optional[int] = described(None, "lossy above 1: accept draft tokens in the top B")
    tau: Optional[float] = described(None, "and within T nats of the top one (default: 1)")
    acceptance: Optional[str] = described(None, "MODULE:FUNCTION, an acceptance rule of your own")
    lenience: Optional[float] = described(None, "with --sampling, lossy below 1: up to p/L a token")
    verifier: Optional[str] = described(None, "the frozen model that a drafter is trained for")
    verifier_revision: Optional[str] = described(None, "its branch, tag or commit on the hub")
    # fairseq's default of -1 fails on data with several shards.
    upsample_primary: int = described(1, "how many times to train on the first shard in an epoch")
    seed: int = II("common.seed")
    num_shards: int = II("dataset.num_shards")
    shard_id: int = II("dataset.shard_id")


@register_task("specdec", dataclass=SpecDecConfig)
class SpecDecTask(TranslationTask):
    cfg: SpecDecConfig

    def __init__(self, cfg: SpecDecConfig, src_dict: Any, tgt_dict: Any) -> None:
        super().__init__(cfg, src_dict, tgt_dict)
        named = {"block_size": cfg.block_size, "beta": cfg.beta, "tau": cfg.tau}
        self.options = Options.from_keywords(named | {"acceptance": named_rule(cfg.acceptance)})
        # Whether fairseq's model is a Spec-Drafter, to train or validate, and not a verifier.
        self.has_a_drafter = False
        self._architecture: str | None = None
        # The frozen verifier. The task holds it, so it is never optimized or saved.
        self.teacher: Teacher | None = None
        self._loaded: WeakKeyDictionary[Any, Generator] = WeakKeyDictionary()
        # For fairseq-interactive: the lines that it has read, and how many `I-` lines each gets.
        self._buffer: NumberedLines | None = None
        self._steps_printed = 0

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        parser.set_defaults(best_checkpoint_metric="tokens_per_pass")

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        self._architecture = getattr(cfg, "arch", None)
        if self.cfg.verifier_revision and not self.cfg.verifier:
            raise SpecDecError("--verifier-revision needs --verifier")
        if _is_a(self._architecture, *_WITH_TEACHER):
            self._open_teacher()
        elif self.cfg.verifier:
            raise SpecDecError(f"--verifier is for training --arch {ATTACHED} or {BLOCKWISE}")
        if from_checkpoint:
            with failing_as(f"the checkpoint does not fit {self.cfg.data}", ValueError):
                model = super().build_model(cfg, from_checkpoint)
            check_sizes_on_loading(model, task_dictionaries(self))
            self.has_a_drafter = isinstance(model, DrafterModel)
            return model
        if not _is_a(cfg.arch, DrafterModel):
            architectures = [name for name in ARCH_MODEL_REGISTRY if _is_a(name, DrafterModel)]
            raise SpecDecError(
                f"--task specdec trains drafters (--arch {', '.join(architectures)}); "
                "train a verifier with --task translation"
            )
        if refused := [name for name in _NOT_FOR_TRAINING if getattr(self.cfg, name)]:
            raise SpecDecError(f"{flag(refused[0])} has no use in training a drafter")
        self.has_a_drafter = True
        model = super().build_model(cfg)
        model.check_decodable(cfg)
        check_restored_shapes(model, restored := restored_checkpoint(cfg))
        if isinstance(model, FairseqSpecDrafter):
            model.check_restored(restored, cfg)
            model.start_from_verifier(cfg, self)
        return model

    def _open_teacher(self) -> None:
        if not self.cfg.verifier:
            raise SpecDecError(
                f"--arch {self._architecture} is trained with --verifier MODEL, and decodes as "
                "--drafter beside that model"
            )
        if self.cfg.truncate_source:
            raise SpecDecError("--truncate-source would change the states that the drafter reads")
        folder = Path(split_paths(self.cfg.data)[0])
        name, revision = self.cfg.verifier, self.cfg.verifier_revision
        checkpoint = open_for_data(name, folder, task_dictionaries(self), revision)
        self.teacher = teacher_for(checkpoint, folder)

    def build_criterion(self, cfg: Any) -> Any:
        criterion = super().build_criterion(cfg)
        for model, (architecture, name, kind) in _WITH_TEACHER.items():
            if _is_a(self._architecture, model) != isinstance(criterion, kind):
                raise SpecDecError(f"--arch {architecture} and --criterion {name} need each other")
        is_independent = self.has_a_drafter and not self.teacher
        if is_independent and not isinstance(criterion, IndependentCriterion):
            raise SpecDecError(
                "a Spec-Drafter is trained with --criterion glancing or all_prefixes"
            )
        return criterion

    def train_step(
        self, sample: Any, model: Any, criterion: Any, optimizer: Any, update_num: int, **rest: Any
    ) -> Any:
        if (update_num + 1) % _UPDATES_A_RELEASE == 0:
            release_freed_memory()
        return super().train_step(sample, model, criterion, optimizer, update_num, **rest)

    def load_dataset(
        self, split: str, epoch: int | None = None, combine: bool = False, **rest: Any
    ) -> None:
        # This call is fairseq-generate's, which needs fairseq's batches even for a drafter.
        if epoch is None and "task_cfg" in rest:
            return super().load_dataset(split, combine=combine, **rest)
        stored, epoch = split, epoch or 1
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
    ) -> BatchGenerator | ReferenceScorer:
        if seq_gen_cls or prefix_allowed_tokens_fn:
            raise unsupported("another generator or a token filter")
        if (self.cfg.num_shards, self.cfg.shard_id) != (1, 0):
            raise SpecDecError(
                "fairseq ignores --num-shards and --shard-id: "
                "pass --distributed-world-size and --distributed-rank"
            )
        flags = check_generation_flags(args)
        self._steps_printed = flags.nbest if flags.print_step else 0
        if flags.score_reference:
            return self._reference_scorer(models, flags)
        if len(models) != 1:
            raise unsupported("an ensemble")
        if isinstance(models[0], DrafterModel):
            return self._drafter_generator(models[0], flags)
        if flags.sampling:
            options = with_sampling(self.options, flags, self.cfg.lenience, self.cfg.seed)
        else:
            self._refuse(["lenience"], "needs --sampling")
            options = with_search(self.options, flags)
        if models[0] not in self._loaded:
            drafter, dictionaries = self.cfg.drafter or "auto", task_dictionaries(self)
            self._loaded[models[0]] = take_over(models[0], dictionaries, drafter, options)
        return SpeculativeGenerator(self._loaded[models[0]], options, flags)

    def _reference_scorer(self, models: list[Any], flags: GenerationConfig) -> ReferenceScorer:
        reason = "has no use with --score-reference, which reads each reference in one pass"
        self._refuse([*_FOR_VERIFYING, "block_size"], reason)
        if any(isinstance(model, DrafterModel) for model in models):
            raise SpecDecError("--score-reference needs a verifier, and --path names a drafter")
        if any(model in self._loaded for model in models):
            raise SpecDecError("an earlier generator has taken the model's weights: load it again")
        return ReferenceScorer(self.tgt_dict, compute_alignment=bool(flags.print_alignment))

    def _drafter_generator(self, model: Any, flags: GenerationConfig) -> DrafterGenerator:
        if self.cfg.drafter or not isinstance(model, FairseqSpecDrafter):
            raise cannot_verify("the model in --path")
        self._refuse(_FOR_VERIFYING, "needs a verifier, and --path names a Spec-Drafter")
        if flags.sampling or flags.beam != 1:
            raise SpecDecError(
                "--path names a Spec-Drafter: pass it as --drafter, and its verifier as --path. To "
                "decode with it alone, which is lossy and greedy, pass --beam 1 and no --sampling"
            )
        return DrafterGenerator(model.drafter, with_search(self.options, flags), flags)

    def _refuse(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            if getattr(self.cfg, name) is not None:
                raise SpecDecError(f"{flag(name)} {reason}")

    def build_dataset_for_inference(self, src_tokens: list[Any], *args: Any, **rest: Any) -> Any:
        """fairseq-interactive calls this for each buffer of lines."""
        first = self._buffer.end if self._buffer else 0
        lines = super().build_dataset_for_inference(src_tokens, *args, **rest)
        self._buffer = NumberedLines(lines, first)
        return self._buffer

    def inference_step(
        self, generator: Any, models: Any, sample: Any, *args: Any, **rest: Any
    ) -> Any:
        hypotheses = super().inference_step(generator, models, sample, *args, **rest)
        # Only fairseq-interactive passes no ids. It takes --print-step, but prints nothing for it.
        if self._buffer and "id" not in sample:
            for number, own in zip(self._buffer.last_batch, hypotheses, strict=False):
                for hypothesis in own[: self._steps_printed]:
                    print(f"I-{number}\t{hypothesis['steps']}")
        return hypotheses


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
