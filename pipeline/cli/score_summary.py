"""The summary that `pipeline score` logs to standard error after a job."""

import logging

from pipeline.scoring.scorer import Scorer
from pipeline.scoring.summary import MIN_PREDICTIONS_FOR_DRIFT, Summary

logger = logging.getLogger(__name__)

MAX_LISTED_DIRECTORIES = 10


def log_summary(summary: Summary, scorer: Scorer, elapsed_seconds: float) -> None:
    status_counts = summary.status_counts.most_common()
    counts_text = ", ".join(f"{count:,} {status}" for status, count in status_counts)
    logger.info(f"Scored in {elapsed_seconds:.1f} s: {counts_text}.")
    if summary.status_counts["unsure"]:
        _log_confidence_threshold(scorer)
    if summary.reused_count:
        logger.info(f"Rows reused from a previous job: {summary.reused_count:,}.")
    if summary.skipped_count:
        logger.info(f"Skipped files that are hidden or are not images: {summary.skipped_count:,}.")
    _log_validation_comparison(summary)
    if summary.measures_accuracy:
        _log_accuracy(summary)


def _log_confidence_threshold(scorer: Scorer) -> None:
    validation = scorer.model.metadata.validation
    if not validation:
        return
    target = f"{100 * scorer.precision:g}% precision on {validation.images:,} validation images"
    if scorer.confidence_threshold > 1:
        logger.info(
            f"No row has the status ok, because no confidence threshold reached {target}. "
            "Use a lower --precision."
        )
    else:
        logger.info(
            f"The status ok requires a confidence of at least {scorer.confidence_threshold:.4f}. "
            f"That threshold was chosen for {target}."
        )


def _log_validation_comparison(summary: Summary) -> None:
    baseline = summary.model_metadata.validation
    if not baseline or summary.label_counts.total() < MIN_PREDICTIONS_FOR_DRIFT:
        return
    metrics = summary.figures
    logger.info(
        f"The mean confidence is {metrics['mean_confidence']:.1%} "
        f"(validation: {baseline.mean_confidence:.1%}), and {metrics['unknown_share']:.1%} of the "
        f"images are unknown (validation: {baseline.unknown_share:.1%})."
    )
    drift_phrases = summary.detect_drift()
    if drift_phrases:
        logger.warning(f"These images drift from the validation data: {'; '.join(drift_phrases)}.")


def _log_accuracy(summary: Summary) -> None:
    if not summary.labeled_counts:
        logger.info("Cannot measure accuracy: no image is in a directory named after a class.")
        return
    metrics = summary.figures
    message = (
        f"Accuracy is {metrics['accuracy']:.2%} on the {summary.labeled_counts.total():,} images "
        "in class directories"
    )
    if "ok_accuracy" in metrics:
        message += f", and {metrics['ok_accuracy']:.2%} on those with the status ok"
    logger.info(f"{message}.")
    if summary.unlabeled_counts:
        _log_unlabeled_directories(summary)


def _log_unlabeled_directories(summary: Summary) -> None:
    counts = summary.unlabeled_counts
    descriptions = [
        f"{directory} ({count:,})"
        for directory, count in counts.most_common(MAX_LISTED_DIRECTORIES)
    ]
    if len(counts) > MAX_LISTED_DIRECTORIES:
        descriptions.append(f"and {len(counts) - MAX_LISTED_DIRECTORIES:,} more")
    image_count = summary.labeled_counts.total() + counts.total()
    logger.warning(
        f"The accuracy omits {counts.total():,} of {image_count:,} images, because the model has "
        f"no class for their directories: {', '.join(descriptions)}. Counting them as errors, "
        f"it is {summary.correct_counts.total() / image_count:.2%}."
    )
