"""Format 2: every record that a saved file can hold, by its tag, with the type of each field.

Tags and field names belong to the format, and not to the classes: a class or an attribute may be
renamed or moved with no change here. A released record never changes; a new one may be added.

A type is ``floats``, ``ints`` or ``bools`` for an array, with its dimensions in brackets; one of
``int``, ``float``, ``bool``, ``text``, ``list``, ``tuple``, ``dict``, ``index``, ``frame`` and
``any``; a tag; or ``list of`` a type. Within a record, one letter is one length. ``a|b`` is either
type, and ``?`` allows None. A field that starts with ``~`` is left out where the fit has no such thing.
"""

from __future__ import annotations

FORMAT_VERSION = 2
Fields = dict[str, str]


def _fields(text: str, *shared: Fields) -> Fields:
    pairs = (each.split(":") for each in text.split(";") if each.strip())
    own = {name.strip(): kind.strip() for name, kind in pairs}
    return {name: kind for each in (*shared, own) for name, kind in each.items()}


_COHORT = _fields("subjects: subjects; recorded: dict")
_DESIGN = _fields(
    """cohort: cohort; is_sampled: bools[N]; inclusion: floats[N]; cohort_size: int;
    selected_on: dict; outcome_names: tuple; notes: list of text"""
)
_CELLS = _fields("cells: groups; cell_sizes: ints[H]; cell_samples: ints[H]", _DESIGN)
_ADJUSTED = _fields("parent: design", _DESIGN)

_MODEL = _fields(
    """endog: floats[n]?; exog: floats[n,p]?; sample: sample?; outcome: text;
    param_names: list of text; labelled: bool; terms: terms?; frame: frame?; options: dict?"""
)
_LINEAR = _fields("offset: floats[n]?; has_offset: bool", _MODEL)
_SIEVE = _fields(
    """members: sieve members?; columns: sieve columns?; conditions: sieve conditions?;
    basis: list?; expensive: list of text; strata: groups?; sieve_name: text;
    assumptions: list of text""",
    _LINEAR,
)
_FOLLOWED = _fields("status: bools[n]?; entry: floats[n]?")
_SETS = _fields(
    """rows: ints[m]; is_case: bools[m]; log_weights: floats[m]?; sizes: ints[K]; labels: index;
    caseless: int"""
)

_FIT = _fields(
    """model: model; params: floats[p]; covariance: floats[p,p]; cov_type: text;
    bootstrap: bootstrap?; bias_step: floats[p]|float; withheld: bools[p]; objective: float;
    is_likelihood: bool; converged: bool; iterations: int; nobs: int; df_model: int;
    df_resid: int; use_t: bool; notes: list of text;
    ~facts: dict; ~degrees: degrees of freedom|pooled estimates?"""
)
_HAZARD = _fields("~baseline: baseline hazard; ~replicate_jumps: floats[B,K]?")
_SIEVE_FIT = _fields("is_default_sieve: bool", _FIT)
_POOLED_FIT = _fields(
    """pooled: pooled estimates; analysis: fit; imputed: dict; imputations: int;
    convergence: convergence?""",
    _FIT,
)
_GIVEN_FITS = _fields(
    """pooled: pooled estimates; analysis: fit?; imputations: int; given: list of fit;
    obstacle: text?; positions: dict""",
    _FIT,
)
_MEASURES = _fields("measures: dict; heading: heading")
_CURVE = _fields("study: evaluated study; name: text; at: float?")

RECORDS: dict[str, Fields] = {
    # Data and formulas
    "groups": _fields("codes: ints[n]; labels: list; names: list of text"),
    "subjects": _fields("index: index; ids: index; of_row: ints[n]; id_name: any"),
    "follow-up": _fields("entry: floats[n]?; exit: floats[n]; event: bools[n]"),
    "own code": _fields("name: text; path: text"),
    "code check": _fields("rows: frame; state: dict; values: any"),
    "formula": _fields("text: text; columns: list; context: dict; r_style: bool; checks: dict"),
    "terms": _fields(
        """formula: formula; names: list of text; positions: dict; has_intercept: bool;
        blocks: list of tuple; states: dict; levels: dict; codings: dict; strata: groups?;
        dropped: dict; absorbed: list of text; notes: list of text"""
    ),
    # Designs
    "cohort": _COHORT,
    "cohort with visits": _fields("outcome: any; visits: ints[N]; events: floats[N]", _COHORT),
    "design": _DESIGN,
    "Bernoulli design": _DESIGN,
    "stratified design": _CELLS,
    "case-control design": _fields("is_case: bools[N]; strata: groups", _CELLS),
    "case-cohort design": _fields(
        "is_case: bools[N]; in_subcohort: bools[N]; strata: groups", _CELLS
    ),
    "goodness-of-fit design": _fields(
        """cells: groups?; is_case: bools[N]?; floor: float?; fixed_size: bool;
        working_residual: floats[N]?""",
        _DESIGN,
    ),
    "extreme-residual design": _fields(
        "strata: groups; bands: int; working_residual: floats[N]?", _DESIGN
    ),
    "response-pattern design": _fields(
        "cells: groups; pattern_probabilities: floats[N,k]", _DESIGN
    ),
    "caliper": _fields("name: text; values: floats[N]; half_width: float"),
    "matching rules": _fields(
        """spells: follow-up; owners: ints[n]; event_times: floats[N]; strata: groups;
        levels: groups; calipers: list of caliper; reuse: bool; future_cases: bool"""
    ),
    "risk sets": _fields(
        """rules: matching rules; labels: index; cases: ints[D]; case_sets: ints[D];
        available: ints[P]; drawn: ints[P]; short: bools[K]; controls: ints[m]?;
        control_sets: ints[m]?; shortfall: ints[P]|int"""
    ),
    "nested design": _fields(
        """risk_sets: risk sets; random_cases: bool; hazards: floats[N]; outright: floats[N];
        is_declared: bool""",
        _DESIGN,
    ),
    "smoothed nested design": _fields(
        "source: nested design; modelled: ints[m]; basis: floats[q,m]; coefficients: floats[q]",
        _DESIGN,
    ),
    "calibrated design": _fields(
        "auxiliaries: floats[q,N]; names: list of text; label: text; factors: floats[n]", _ADJUSTED
    ),
    "response strata": _fields("observed: bools[n]; weights: floats[n]; strata: groups"),
    "response model": _fields(
        "observed: bools[n]; weights: floats[n]; x: floats[q,n]; ~chances: floats[n]"
    ),
    "nonresponse design": _fields(
        "response: response strata|response model; given: text", _ADJUSTED
    ),
    "training design": _fields("multiplicity: floats[M]", _ADJUSTED),
    "sample": _fields(
        """design: design?; index: index; rows: ints[n]; subjects: ints[n]; ids: index;
        notes: list of text"""
    ),
    # Models
    "model": _MODEL,
    "family": _fields("name: text; arguments: dict; link: text; link_arguments: dict"),
    "GLM": _fields("family: family; estimator: text; clustered: bool", _LINEAR),
    "Cox model": _fields(
        """strata: groups?; estimator: text; ties: text; recurrent: bool; own_sandwich: bool;
        published_variance: bool""",
        _LINEAR,
        _FOLLOWED,
    ),
    "time scale": _fields("times: floats[K]; observed: floats[S,k]; delayed: bool"),
    "labelled sets": _fields("times: floats[K]?; strata: groups?", _SETS),
    "design's sets": _fields(
        "design: nested design; numbers: ints[K]; time_scale: time scale?", _SETS
    ),
    "other aliquots": _fields("members: ints[m]; exog: floats[m,p]; offset: floats[m]?"),
    "conditional logit": _fields(
        """matched: labelled sets|design's sets?; strata: groups?; follow_up: follow-up?;
        has_design: bool; samples_risk_sets: bool; lost_rows: bool;
        other_aliquots: other aliquots?; failed_aliquots: int; aliquot_notes: tuple""",
        _LINEAR,
    ),
    "visits": _fields("order: ints[n]; counts: ints[N]; times: floats[n]?"),
    "marginalized model": _fields(
        """dependence_terms: list of terms?; id_name: any; estimator: text; grid_level: int;
        visits: visits?; exog_transition: floats[n,q]?; exog_latent: floats[n,r]?;
        widths: list of int""",
        _LINEAR,
    ),
    "sieve members": _fields("sample: sample; design: design?; numbers: ints[n]"),
    "sieve columns": _fields(
        "cheap: floats[p,n]; features: floats[f,k]; feature_of: ints[p]; point: ints[n]"
    ),
    "sieve conditions": _fields(
        """values: floats[q,n]; sources: list of text; outside: list of text; merged: list of text;
        outcome_dependent: dict"""
    ),
    "sieve Cox model": _fields("", _SIEVE, _FOLLOWED),
    "sieve GLM": _fields("family: family", _SIEVE),
    "imputed variable": _fields(
        """name: text; values: floats[n]; labels: list?; is_number: bool; is_ordered: bool; scale: text;
        limit: floats[n]; below: bools[n]"""
    ),
    "imputed cohort": _fields(
        "template: model; variables: list of imputed variable; numbers: ints[n]; ranks: ints[n]"
    ),
    "imputation predictors": _fields(
        "values: floats[q,n]; columns: list of text; outcome_dependent: dict; notes: list of text"
    ),
    "imputation model": _fields(
        """cohort: imputed cohort?; design: design?; predictors: imputation predictors?;
        family: family?; analysis_title: text; check_selection: bool""",
        _MODEL,
    ),
    "model of given fits": _fields(
        "analysis_title: text; given_facts: dict; family: family?; has_offset: bool", _MODEL
    ),
    "estimating equation": _fields(
        "function: own code; columns: list of text; start: floats[q]; fingerprint: floats[k]",
        _MODEL,
    ),
    "regression model": _fields("start: floats[q]; fingerprint: floats[k]?", _LINEAR, _FOLLOWED),
    # Fits
    "bootstrap": _fields("entropy: int; numbers: list of int; params: floats[B,p]"),
    "degrees of freedom": _fields(
        """by_parameter: floats[p]; subjects: int; root: floats[r,p]; rows: floats[n,r]?;
        moments: floats[k,k]?; term_tests: dict"""
    ),
    "baseline hazard": _fields(
        """times: floats[K]; slot_strata: ints[K]; jumps: floats[K]; center: floats[p];
        shift: float; strata: groups?; observed: floats[S,k]; delayed: bool"""
    ),
    "hazard information": _fields(
        "diagonal: floats[K]; subdiagonal: floats[k]; remainder: sparse?"
    ),
    "hazard estimate": _fields(
        """jumps: floats[K]; opens_stratum: bools[K]; information: hazard information;
        loadings: floats[K,d]; coefficient_loadings: floats[p,d]"""
    ),
    "pooled estimates": _fields(
        "estimates: floats[m,p]; within: floats[p,p]; degrees: float; term_degrees: floats[p]?"
    ),
    "convergence": _fields(
        """names: list of text; imputed: list of int; memory: floats[v]; burn_in: floats[b,v];
        means: floats[m,c,v]"""
    ),
    "labelled fit": _fields("fit: fit"),
    "fit": _FIT,
    "GLM fit": _fields("scale: float", _FIT),
    "Cox fit": _fields("", _FIT, _HAZARD),
    "conditional logit fit": _fields("", _FIT, _HAZARD),
    "marginalized fit": _fields(
        "on_boundary: bool; identified: bool; grid_level: int; quadrature_error: float; gaps: text?",
        _FIT,
    ),
    "sieve GLM fit": _fields("scale: float", _SIEVE_FIT),
    "sieve Cox fit": _fields("~baseline: baseline hazard; ~hazard: hazard estimate", _SIEVE_FIT),
    "equation fit": _FIT,
    "regression fit": _fields(
        "typical_time: float?; tried_linear: floats[k]; tried_risks: floats[j]?", _FIT
    ),
    "pooled fit": _POOLED_FIT,
    "pooled Cox fit": _fields("~baseline: baseline hazard", _POOLED_FIT),
    "pooled given fits": _GIVEN_FITS,
    "pooled given Cox fits": _fields("~baseline: baseline hazard", _GIVEN_FITS),
    # Measures, curves and tables
    "heading": _fields("facts: dict; notes: list of text"),
    "measure": _fields(
        """name: text; estimate: float; se: float; scale: text; influence: floats[n];
        design: design?; heading: heading; df: float"""
    ),
    "measures": _MEASURES,
    "evaluated study": _fields(
        """sample: sample; outcome: text; event: bools[n]; follow_up: follow-up?; start: float?;
        censoring: tuple?; replicate: floats[N]?; overlap: float; notes: list of text;
        corrected: bool"""
    ),
    "predictions": _fields(
        """name: text; score: floats[n]; ranking: floats[n]; linear: dict; risks: dict;
        folds: ints[n]?; strata: ints[n]?; on_own_data: bool"""
    ),
    "evaluation": _fields("study: evaluated study; predicted: predictions", _MEASURES),
    "test of added terms": _fields("statistic: float; df: int; pvalue: float; distribution: text"),
    "added value": _fields(
        """levels: list of list; test: test of added terms?; study: evaluated study;
        pair: list of predictions""",
        _MEASURES,
    ),
    "ROC curve": _fields("score: floats[n]; groups: groups?", _CURVE),
    "calibration curve": _fields(
        "risk: floats[n]; groups: float; folds: ints[n]?; on_own_data: bool", _CURVE
    ),
    "decision curve": _fields("risk: floats[n]; thresholds: floats[k]", _CURVE),
    "survival curves": _fields(
        """name: text; sample: sample; follow_up: follow-up; competing: bools[n]; groups: groups;
        start: float; notes: list of text"""
    ),
    "baseline table": _fields("table: frame; sizes: frame; facts: dict; notes: list of text"),
    # Planning
    "pull list": _fields(
        "cohort: cohort; sheet: frame; numbers: ints[n]; is_case: bools[n]?; description: text"
    ),
    "simulation": _fields(
        """entropy: int; alpha: float; source: text; is_fixed: bool; readings: dict; truth: dict;
        null: dict; problems: list; replicates: int; reference: text"""
    ),
    "comparison of designs": _fields(
        "table: frame; facts: dict; notes: list of text; power: float; is_reverse: bool"
    ),
}
