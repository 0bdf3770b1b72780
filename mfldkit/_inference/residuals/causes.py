"""From the evidence of all tests to the likely cause, in the words of the function that the user called.

One defect sets off several tests. A hot pixel also spoils the width, and a wrong width also correlates
the residual. So a `Cause` says only whether its own signs are there. Each field lists its causes from the
most specific signs to the least, and the first that fits is reported.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from mfldkit._inference.arguments import SelectionRule
from mfldkit._inference.residuals.evidence import Evidence, Survey
from mfldkit._inference.tables import Finding
from mfldkit._support.display import counted

# The least effects that are worth a warning. Smaller ones hardly change the atoms or their errors.
LEAST_CORRELATION = 0.1
_LEAST_SMOOTH_SHARE = 0.03
_LEAST_NOISE_RATIO = 1.5
# Too low a given noise adds false atoms, while too high a one only loses weak atoms and gets more room.
_HIGHEST_VARIANCE_RATIO = 1.4
_LOWEST_VARIANCE_RATIO = 0.5
# Structure is smooth if whole blocks keep this share of the correlation between neighbours.
_SMOOTH_SHARE = 0.4
# It follows the atoms if less than this share of its correlation is found away from them.
_OFF_ATOMS_SHARE = 0.5


class Wording(NamedTuple):
    """One field's words, and the remedies that it offers."""

    sample: str
    atom: str
    part: str
    """Some adjacent samples, in the plural."""
    count_name: str
    outlier_cause: str
    background_remedy: str
    noise_remedy: str = "pass the inverse variances as sample_weight, or correct any that you gave"


class Symptoms:
    """The evidence of one fit or stack, and what several causes ask of it."""

    def __init__(self, survey: Survey, rule: SelectionRule, words: Wording) -> None:
        self._survey = defaultdict(Evidence, survey)
        self.rule = rule
        self.words = words

    def __getitem__(self, test: str) -> Evidence:
        return self._survey[test]

    @property
    def is_limited(self) -> bool:
        """Whether the user's count or penalty may have kept atoms out."""
        return self.rule.count is not None or self.rule.penalty is not None

    @property
    def is_correlated(self) -> bool:
        """Whether neighbours in the residual are."""
        return self["neighbours"].exceeds(LEAST_CORRELATION)

    @property
    def is_smooth(self) -> bool:
        """Whether that correlation reaches across long stretches."""
        blocks = self["blocks"]
        return (
            blocks.exceeds(_LEAST_SMOOTH_SHARE) and blocks.effect > _SMOOTH_SHARE * self["neighbours"].effect
        )

    @property
    def is_correlated_off_atoms(self) -> bool:
        """Whether it is also there away from the atoms."""
        least = max(_OFF_ATOMS_SHARE * self["neighbours on atoms"].effect, LEAST_CORRELATION)
        return self["neighbours off atoms"].exceeds(least)

    @property
    def follows_atoms(self) -> bool:
        """Whether it is on the atoms alone."""
        return self["neighbours on atoms"].exceeds(LEAST_CORRELATION) and not self.is_correlated_off_atoms

    @property
    def is_level_wrong(self) -> bool:
        """Whether the residual's size belies the noise that was given."""
        ratio = math.exp(self["level"].effect)
        return self["level"].exceeds(0) and not _LOWEST_VARIANCE_RATIO < ratio < _HIGHEST_VARIANCE_RATIO


Cause: TypeAlias = Callable[[Symptoms], Finding | None]


def findings_from(seen: Symptoms, causes: Sequence[Cause]) -> tuple[Finding, ...]:
    """Each kind of bad sample that was found, or else the first of `causes` whose signs are there."""
    if bad_samples := tuple(_bad_samples(seen)):
        return bad_samples
    first = next(filter(None, (cause(seen) for cause in causes)), None)
    return () if first is None else (first,)


def _bad_samples(seen: Symptoms) -> Iterator[Finding]:
    noun = seen.words.sample
    remedy = f"set those {noun}s to NaN"
    if count := seen["clipped"].count:
        symptom = f"{counted(count, noun)} share the same extreme value"
        yield Finding("clipping", symptom, "the data are saturated or clipped", remedy)
    if count := seen["constant"].count:
        symptom = f"{counted(count, noun)} lie in constant regions, with no noise"
        yield Finding("no data", symptom, "regions with no data were filled in, as with zeros", remedy)
    if count := seen["outliers"].count:
        yield _outliers(count, seen.words)


def _outliers(count: int, words: Wording) -> Finding:
    symptom = f"the residual has {counted(count, 'outlier')} far beyond the noise"
    return Finding("outliers", symptom, words.outlier_cause, f"set those {words.sample}s to NaN")


def extreme_samples(seen: Symptoms) -> Finding | None:
    """Samples far beyond the noise, although they do not stand alone."""
    return _outliers(seen["extremes"].count, seen.words) if seen["extremes"].count else None


def absorbed_background(seen: Symptoms) -> Finding | None:
    """The atoms themselves have taken the background's place."""
    return _background("the atoms add up to a smooth background", seen) if seen["carpet"].count else None


def smooth_residual(seen: Symptoms) -> Finding | None:
    """The background has been left in the residual."""
    if not seen.is_smooth:
        return None
    return _background("the residual is smooth, and correlated over long stretches", seen)


def _background(symptom: str, seen: Symptoms) -> Finding:
    return Finding("background", symptom, "the background drifts or is uneven", seen.words.background_remedy)


def too_few_allowed(seen: Symptoms) -> Finding | None:
    """The user's count or penalty has kept a clear atom out. A smooth residual must be largely that atom."""
    is_drift = seen.is_smooth and seen["leftover"].effect < _SMOOTH_SHARE
    return leftover_atom(seen) if seen.is_limited and not is_drift else None


def leftover_atom(seen: Symptoms) -> Finding | None:
    """The residual holds a clear atom."""
    if not seen["leftover"].count:
        return None
    noun, count_name = seen.words.atom, seen.words.count_name
    symptom = f"a significant {noun} is left over in the residual"
    if seen.rule.count is not None:
        return Finding("leftover", symptom, f"{count_name} is too small", "raise it, or leave it out")
    if seen.rule.penalty is not None:
        return Finding("leftover", symptom, "penalty is too strong", "lower it, or leave it out")
    return Finding("leftover", symptom, f"the search ended with too few {noun}s", f"give {count_name}")


def unequal_channels(seen: Symptoms) -> Finding | None:
    """Some channels are noisier than others."""
    return _unequal_noise("channels", seen["channels"], seen.words)


def unequal_parts(seen: Symptoms) -> Finding | None:
    """Some parts of the data are noisier than others, and not because of a smooth misfit."""
    if seen["neighbours"].effect >= _OFF_ATOMS_SHARE:
        return None
    return _unequal_noise(seen.words.part, seen["stretches"], seen.words)


def _unequal_noise(where: str, evidence: Evidence, words: Wording) -> Finding | None:
    if not evidence.exceeds(math.log(_LEAST_NOISE_RATIO)):
        return None
    ratio = math.exp(evidence.effect)
    symptom = f"the residual is at least {ratio:.1f} times larger in some {where} than in others"
    return Finding("unequal noise", symptom, f"the {where} have unequal noise", words.noise_remedy)


def wrong_noise_level(seen: Symptoms) -> Finding | None:
    """A white residual of another size than the user said."""
    if not seen.is_level_wrong or seen.is_correlated:
        return None
    log_ratio = seen["level"].effect
    size = f"the residual is {math.exp(log_ratio / 2):.2g} times as large as"
    if seen.rule.counts_photons:
        remedy = 'correct them, or use loss="squared"'
        return Finding("noise level", f"{size} the noise of counts", "gain or offset is wrong", remedy)
    cause = "noise is too small, which adds false atoms" if log_ratio > 0 else "noise is too large"
    return Finding("noise level", f"{size} the given noise", cause, "correct noise, or leave it out")


def gross_gain(seen: Symptoms) -> Finding | None:
    """Counts that are several times as noisy as they should be. Their false atoms pass for other defects."""
    is_gross = seen.rule.counts_photons and seen["level"].effect > math.log(2 * _HIGHEST_VARIANCE_RATIO)
    return wrong_noise_level(seen) if is_gross else None


def correlated_noise(seen: Symptoms) -> Finding | None:
    """Neighbours in the residual are alike, for no other known reason."""
    if not seen.is_correlated:
        return None
    return Finding(
        "correlation",
        f"neighbours in the residual have the correlation {seen['neighbours'].effect:.2f}",
        "the noise is correlated, which makes the standard errors wrong and can add false atoms",
        "fit the data before any smoothing or resampling, or average them in bins",
    )
