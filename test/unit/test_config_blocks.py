"""The blocks `optimizer`, `training run` and `inference serve`."""

import pytest
from programs import checked, codes, diagnostics

MODEL = """\
const WARMUP = 10
const RATE : f64 = 0.5
dim B
dim T
module M { param w : ℝ[9, 9] }
module Generic{N : dim} { }
fn loss(θ : params M, k : key, batch : (idx[9][batch: B, seq: T], ℝ[T, batch: B, 2]),
        r : f64 = 0.1) = sum(θ.w)
fn unbatched(θ : params M, x : ℝ[2]) -> ℝ = sum(x)
fn vector(θ : params M, x : ℝ[batch: B]) = x
fn undeclared(θ : params M, ids : idx[9][batch: B, seq: T]) = ids[seq: -1]
fn next(θ : params M, ids : idx[9][batch: B, seq: T], t : f64 = 1.0)
  -> idx[9][batch: B] = ids[seq: -1]
"""
RUN = "model = M; objective = loss; optimizer = adamw"


def block(kind, fields):
    others = "optimizer adamw { }\noptimizer sgd { }\n" * (kind == "training run")
    return f"{MODEL}{others}{kind} {{\n{fields.replace('; ', chr(10))}\n}}"


def fields_of(kind, fields):
    return checked(block(kind, fields), "nets/a.psk").main.configs[-1].fields


def test_an_optimizer_has_defaults():
    defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    assert fields_of("optimizer adamw", "") == defaults | {"schedule": "constant", "warmup": 0}
    given = "lr : RATE / 2; betas : (f64, f64) = (0.5, 0); grad_clip = 1; "
    given += "schedule : linear(warmup = WARMUP)"
    changed = {
        "lr": 0.25,
        "betas": (0.5, 0.0),
        "grad_clip": 1.0,
        "schedule": "linear",
        "warmup": 10,
    }
    assert fields_of("optimizer adamw", given) == defaults | changed


def test_a_training_run_keeps_its_pipeline():
    data = 'data = stream "d.psk.d" |> take(n = 5); |> batch(B = 4) |> shuffle(seed = 7)'
    fields = fields_of("training run", f'{RUN}; {data}; checkpoint every 3 steps to "out"')
    assert (fields.pop("model").name, fields.pop("objective").name) == ("M", "loss")
    assert fields == {
        **{"optimizer": "adamw", "epochs": 1, "checkpoint": (3, "nets/out")},
        **{"data": "nets/d.psk.d", "take": 5, "batch": 4, "shuffle": 7},
    }


def test_an_axis_argument_is_optional_like_any_other():
    assert fields_of("inference serve", "model = M; cache = kv_cache()")["cache"] == "kv_cache()"


def test_serving_takes_the_first_function_that_fits():
    clauses = "batching = static(batch = 2); precision = budget(kl = 0.01); | quantize(int8)"
    fields = fields_of("inference serve", f'model = M; tokenizer = "t.json"; {clauses}')
    assert fields["generate"].name == "next" and fields["tokenizer"] == "nets/t.json"
    assert fields["precision"] == "budget(kl = 0.01) | quantize(int8)"


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        *(
            ("optimizer adamw", fields)
            for fields in (
                *("lr = 1; lr = 2", "lr = -1", "lr = T", "lr : nat = 1", "betas = (0.9,)"),
                *("betas = (1, 0.9)", "betas = (0.9, 1.5)"),
                *("schedule = cosine(10)", "schedule = cosine(warmup = 1.5)", "schedule = cosine"),
                *("schedule = constant(warmup = 1)", 'checkpoint every 1 steps to "a"'),
            )
        ),
        *(
            ("training run", RUN.replace(right, wrong))
            for right, wrong in [
                *(("model = M", ""), ("= M", "= Generic"), ("= M", "= Absent"), ("adamw", "sgd")),
                *(("adamw", "lion"), ("loss", "unbatched"), ("loss", "vector"), ("loss", "M.f")),
            ]
        ),
        *(
            ("training run", f"{RUN}; {field}")
            for field in (
                *('data = "d"', 'data = stream "d"', 'data = stream "d" |> batch(B = 0)'),
                *('data = stream "d" |> batch(B = 1) |> batch(B = 1)', "epochs = 1.0"),
                *('data = stream "d" |> batch(B = 1, size = 1)', "parallel = tensor_parallel(a)"),
                "parallel = pipeline(stages = 2) | data_parallel(replicas = auto)",
            )
        ),
        *(
            ("inference serve", f"model = M; {field}")
            for field in (
                *(
                    "generate = undeclared",
                    "generate = loss",
                    "weights = final",
                    "target = tpu(v5)",
                ),
                *("batching = dynamic(timeout = 5)", "cache = kv_cache(seq)"),
            )
        ),
    ],
)
def test_a_wrong_field_is_one_error(kind, fields):
    assert codes(block(kind, fields)) == "E2010"


def test_a_misspelled_field_is_corrected():
    (error,) = diagnostics(block("optimizer adamw", "weight_decoy = 0.1"))
    assert error.help == "did you mean `weight_decay`?"


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("(idx[9][3], ℝ[3, 2])", ""),
        ("(idx[5][other: 3], ℝ[3, 2])", ""),
        ("(idx[10][3], ℝ[3, 2])", "E2010"),
        ("(idx[9][3], ℝ[4, 2])", "E2010"),
        ("(idx[9][3], ℝ[3, 3])", "E2010"),
        ("(ℝ[3], ℝ[3, 2])", "E2010"),
        ("idx[9][3]", "E2010"),
        ("params M", "E2010"),
        ("no type", "E2010"),
        (None, "W0002"),
    ],
)
def test_the_data_file_must_hold_the_objectives_samples(tmp_path, stored, expected):
    if stored:
        type = stored.encode()
        header = b"PSKD\1\0" + len(type).to_bytes(4, "little") + type + bytes(8)
        (tmp_path / "d.psk.d").write_bytes(header)
    text = block("training run", f'{RUN}; data = stream "d.psk.d" |> batch(size = 2)')
    assert codes(text, tmp_path / "a.psk") == expected
