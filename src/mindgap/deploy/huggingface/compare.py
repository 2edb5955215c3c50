"""`mindgap compare` on Hugging Face models, and on all the checkpoints in a Trainer's output folder."""

from collections.abc import Sequence
from dataclasses import replace

from mindgap.deploy.gate.judgement import Checkpoint, Judgement, judge
from mindgap.deploy.gate.limits import Limits
from mindgap.deploy.gate.measures import MeasureLimits
from mindgap.deploy.huggingface.encoding import EncodedText
from mindgap.deploy.huggingface.inputs import TextData, load_pair, make_scorer, read_texts, without_new_examples
from mindgap.deploy.huggingface.language import SELF_WRITTEN_NOTE, write_own_texts
from mindgap.deploy.huggingface.loading import load_model, quiet_transformers
from mindgap.deploy.huggingface.sources import ModelSource
from mindgap.models.devices import best_device, true_fp32
from mindgap.run.api import preserve_process_state
from mindgap.support.errors import UserError
from mindgap.support.progress import stage

SELF_WRITTEN_TEXTS = 128


def compare_models(
    base_source: ModelSource,
    tuned_sources: Sequence[ModelSource],
    data: TextData,
    limits: Limits,
    measure_limits: MeasureLimits,
    trust: bool,
) -> Judgement:
    """Judge each tuned model against the base model, and return the judgement of the best."""
    with preserve_process_state(), quiet_transformers(), true_fp32():
        base, tuned = load_pair(base_source, tuned_sources[-1], trust)
        old, new = read_texts(data, base, tuned)
        old, notes = without_new_examples(old, new)
        notes += tuned.notes
        old = _test_examples(old, "old data", notes)
        new = _test_examples(new, "new data", notes)
        base.module.to(best_device())
        if not old:
            notes.append(SELF_WRITTEN_NOTE)
            with stage("Letting the base model write old data"):
                old = write_own_texts(base, SELF_WRITTEN_TEXTS)
        with stage(f"Testing {base.name}"):
            scorer = make_scorer(base, old, new)
        del base  # Only one model at a time is kept.

        vocabulary = tuned.tokenizer.get_vocab()
        judgements: list[Judgement] = []
        for source in reversed(tuned_sources):  # The last one is already loaded.
            with stage(f"Testing {source.name}"):
                if judgements:
                    tuned = load_model(source, trust, base_source)
                if tuned.tokenizer.get_vocab() != vocabulary:
                    raise UserError(
                        f"{source.name} and {tuned_sources[-1].name} have different tokenizers, so they are not from "
                        "one training run. Compare them one at a time."
                    )
                tuned.module.to(best_device())
                judgements.insert(0, judge(scorer.evidence(tuned), limits, measure_limits))
                del tuned

    judgement = judgements[0]
    if tuned_sources[0].step is not None:
        checkpoints = [
            Checkpoint("." if source.step is None else source.name, source.step, result)
            for source, result in zip(tuned_sources, judgements, strict=True)
        ]
        judgement = _choose_checkpoint(checkpoints)
    tuned_name = judgement.chosen_checkpoint.name if judgement.chosen_checkpoint else tuned_sources[0].name
    which_models = f"The old model is {base_source.name}, and the new one is {tuned_name}."
    judgement.notes = [which_models, *notes, *judgement.notes]
    judgement.shows_texts = True
    return judgement


def _test_examples(texts: list[EncodedText], role: str, notes: list[str]) -> list[EncodedText]:
    """Return the examples that a `split` column does not mark for training, and add a note if that leaves some out."""
    kept = [text for text in texts if not text.example.is_for_training]
    if texts and not kept:
        raise UserError(f"The split of every example in the {role} is train. Add test examples, or remove that column.")
    if len(kept) < len(texts):
        notes.append(f"The {role} have their own split, so only their {len(kept):,} test examples count.")
    return kept


def _choose_checkpoint(checkpoints: list[Checkpoint]) -> Judgement:
    """Return the judgement of the checkpoint to ship, or of the last one if all fail, with the results of all.

    Of those with the best verdict, it is the one that does best on the new data, or without such data the latest.
    """

    def gain(checkpoint: Checkpoint) -> float:
        evidence = checkpoint.judgement.evidence
        return evidence.gain if evidence and evidence.is_update else 0.0

    last = checkpoints[-1]
    passed = [checkpoint for checkpoint in checkpoints if checkpoint.judgement.verdict == "PASSED"]
    undecided = [checkpoint for checkpoint in checkpoints if checkpoint.judgement.verdict == "UNDECIDED"]
    candidates = passed or undecided or [last]
    chosen = max(reversed(candidates), key=gain)  # `max` takes the first of equals, which is then the latest.

    if passed:
        lead = f"Ship {chosen.name}."
    elif undecided:
        lead = f"No checkpoint passes, and the best that does not fail is {chosen.name}."
    else:
        lead = f"No checkpoint passes. These are the results of {chosen.name}."
    if last.judgement.verdict != chosen.judgement.verdict:
        lead += f" Do not ship {last.name}, whose verdict is {last.judgement.verdict}."
    notes = list(chosen.judgement.notes)
    if len(checkpoints) > 1 and (passed or undecided):
        notes.append("It was chosen on these same test examples, so it may do a little worse on others.")
    return replace(chosen.judgement, lead=lead, notes=notes, checkpoints=checkpoints, chosen_checkpoint=chosen)
