"""`coherl probe` on files of features."""

import gzip
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from coherl import probe
from coherl.errors import UserError
from coherl.probe import formats
from coherl.theory import checks

FEATURES = np.random.default_rng(0).normal(size=(300, 3))
OTHER = np.random.default_rng(1).normal(size=(300, 3))
EXPECTED = probe.effective_dimension(FEATURES).summary()


@pytest.fixture
def probed(coherl):
    return lambda *arguments: json.loads(coherl("probe", *arguments, "--json").out)


WRITERS = {
    "plain.npy": lambda path: np.save(path, FEATURES),
    "columns.npy": lambda path: np.save(path, np.asfortranarray(FEATURES.astype(">f8"))),
    "one.npz": lambda path: np.savez(path, FEATURES),
    "packed.npz": lambda path: np.savez_compressed(
        path, labels=np.arange(300), phi=FEATURES, notes=np.array([{}])
    ),
    "named.npz": lambda path: np.savez(path, a=OTHER, features=FEATURES),
    "two.safetensors": lambda path: safetensors.numpy.save_file(
        {"a": np.arange(7), "phi": FEATURES}, path
    ),
    "no suffix": lambda path: safetensors.numpy.save_file({"phi": FEATURES}, path, {"by": "a"}),
    "spaces.txt": lambda path: np.savetxt(path, FEATURES, header="a b c"),
    "packed.csv.gz": lambda path: np.savetxt(path, FEATURES, delimiter=","),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_result(probed, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert probed(tmp_path / name) == EXPECTED


def test_safetensors_that_start_like_a_pickle(probed, tmp_path):
    contents = (safetensors.numpy.save({"x" * length: FEATURES}) for length in range(1, 99))
    (tmp_path / "x.safetensors").write_bytes(
        next(content for content in contents if content[0] == 0x80)
    )
    assert probed(tmp_path / "x.safetensors") == EXPECTED


def test_bfloat16(coherl, tmp_path):
    rounded = FEATURES.astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"phi": rounded}, tmp_path / "x.safetensors")
    output = coherl("probe", tmp_path / "x.safetensors", "--json")
    assert json.loads(output.out) == probe.effective_dimension(np.float32(rounded)).summary()
    assert "rounded to bfloat16, so the rank cut-off is 0.00" in output.err
    np.save(tmp_path / "x.npy", rounded)
    assert "such as bfloat16" in coherl("probe", tmp_path / "x.npy", status=2).err


@pytest.mark.parametrize("form", ["%.2f", "%.3g", "%s"])
def test_text_with_few_digits_has_its_true_rank(probed, tmp_path, form):
    features = FEATURES @ np.random.default_rng(2).normal(size=(3, 20))
    np.savetxt(tmp_path / "x.csv", np.float16(features) if form == "%s" else features, form, ",")
    assert probed(tmp_path / "x.csv")["rank"] == 3
    assert probed(tmp_path / "x.csv", "--cutoff", 1e-5)["rank"] == 20


def test_float8(probed, tmp_path):
    rounded = FEATURES.astype(ml_dtypes.float8_e4m3fn)
    safetensors.numpy.save_file({"a": np.arange(7), "phi": rounded}, tmp_path / "x.safetensors")
    assert probed(tmp_path / "x.safetensors")["feature_norm"] == pytest.approx(
        np.linalg.norm(np.float64(rounded), axis=1).mean()
    )


def test_keys_successors_and_fewer_states(coherl, probed, tmp_path):
    path = tmp_path / "x.npz"
    np.savez(
        path,
        now=FEATURES,
        later=OTHER,
        inverse=FEATURES / np.square(FEATURES).sum(axis=1, keepdims=True),
    )
    np.save(tmp_path / "next.npy", OTHER)
    assert "'now' [300, 3], 'later' [300, 3]" in coherl("probe", path, status=2).err
    assert "Did you mean now?" in coherl("probe", path, "--key", "noww", status=2).err
    assert probed(path, "--key", "now") == EXPECTED
    for flags in (("--next_key", "later"), ("--next", tmp_path / "next.npy")):
        dot = probed(path, "--key", "now", *flags)["feature_dot"]
        assert dot == pytest.approx(np.trace(FEATURES @ OTHER.T) / 300)
    fewer = probed(path, "--key", "now", "--next_key", "inverse", "--states", 99)
    # The pairs stay together.
    assert (fewer["states"], fewer["feature_dot"]) == pytest.approx((99, 1))
    assert "using them all" in coherl("probe", path, "--key", "now", "--states", 301).err


def test_the_plain_output_names_sources_and_thresholds(coherl, tmp_path):
    np.save(tmp_path / "x.npy", FEATURES)
    lines = dict(
        line.split(maxsplit=1) for line in coherl("probe", tmp_path / "x.npy").out.splitlines()
    )
    assert lines.keys() == EXPECTED.keys()
    assert lines["srank"].startswith("3 ")
    assert lines["srank"].endswith("99% of their sum (Kumar et al. 2021)")


@pytest.mark.parametrize(
    "name", ["plain.npy", "one.npz", "packed.npz", "two.safetensors", "packed.csv.gz"]
)
@pytest.mark.parametrize("kept", [0, 3, 40, -9])
def test_a_cut_file_is_refused(coherl, tmp_path, name, kept):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:kept])
    assert name in coherl("probe", path, status=2).err


def test_a_damaged_npz_is_refused(coherl, tmp_path):
    path = tmp_path / "x.npz"
    np.savez(path, FEATURES)
    path.write_bytes(path.read_bytes().replace(FEATURES[-1].tobytes(), OTHER[-1].tobytes()))
    assert "CRC" in coherl("probe", path, status=2).err


@pytest.mark.parametrize(
    ("array", "flags", "message"),
    [
        (np.ones((0, 4)), (), "non-empty"),
        (np.ones(4), (), "shape (4,)"),
        (np.float64(1), (), "shape ()"),
        (FEATURES.T, (), "3 states for 300 features"),
        (np.array([[{}]]), (), "Python objects"),
        (np.array([["a"]]), (), "real numbers"),
        (np.where(np.arange(300)[:, None] < 290, FEATURES, np.nan), ("--states", 299), "Row 290 "),
        (FEATURES, ("--key", "a"), "leave out the key"),
        (FEATURES, ("--skip_columns", 1), "are for CSV"),
        (FEATURES, ("--percent", 5), "goes with a run"),
        (FEATURES, ("--cutoff", "nan"), "between 0 and 1"),
        (FEATURES, ("--out", "page.png"), "HTML"),
    ],
)
def test_mistakes(coherl, tmp_path, array, flags, message):
    np.save(tmp_path / "x.npy", array)
    assert message in coherl("probe", tmp_path / "x.npy", *flags, status=2).err


def table(form="{},{},{}\n", top=""):
    return top + "".join(form.format(*row, i=i, j=i + 1) for i, row in enumerate(FEATURES.tolist()))


TABLES = {
    "bare": table().rstrip(),
    "header": table(top="a,b,c\n"),
    "Excel": table("{},{},{},,\r\n", "\ufeffa,b,c,,\r\n"),
    "title and gaps": table("{},{},{}\n\n", "Features of run,7,\n,,\n# note\na,b,c\n"),
    "quoted": table('"{}", "{}", "{}"\n', '"a, first","b","c"\n'),
    "tabs": table("{}\t{}\t{}\n", "unit 0\tunit 1\tunit 2\n"),
    "aligned": table("  {:>25} {:>25} {:>25}\n"),
    "decimal comma": table("{};{};{}\n", "sep=;\n").replace(".", ","),
    "quoted decimal comma": table('"{}","{}","{}"\n').replace(".", ","),
    "minus sign": table().replace("-", "\N{MINUS SIGN}"),
    "margin": table(",{},{},{}\n"),
    "pandas": table("{i},{},{},{}\n", ",0,1,2\n"),
    "pandas without index": table(top="0,1,2\n"),
    "pandas twice": table("{i},{i},{},{},{}\n", ",Unnamed: 0,a,b,c\n"),
    "R write.csv": table('"{j}",{},{},{}\n', '"","V1","V2","V3"\n'),
    "R write.table": table('"{j}" {} {} {}\n', '"V1" "V2" "V3"\n'),
    "steps": table("{i},{},{},{}\n", "step,a,b,c\n"),
    "steps as floats, last": table("{},{},{},{i}00.0\n", "a,b,c,global_step\n"),
    "a column of totals": table("{},{},{},7.5\n", "a,b,c,Total\n"),
    "labels": table("./é/{i}.png,{},{},{},cat\n", "file,0,1,2,label\n"),
}


def read(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return np.concatenate(list(formats.read(path).blocks()))


@pytest.mark.parametrize("name", TABLES)
def test_ordinary_tables(tmp_path, name):
    np.testing.assert_array_equal(read(tmp_path / "x.csv", TABLES[name]), FEATURES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1251", "shift_jis"])
def test_encodings_of_a_long_table(tmp_path, encoding):
    minus = "\N{MINUS SIGN}" if encoding.startswith("utf") else "-"
    rows = table("{},{},{},sЯ{i}\n")
    text = rows * 5 + rows.replace("-", minus)  # past the start, from which the encoding is judged
    np.testing.assert_array_equal(
        read(tmp_path / "x.csv", text, encoding), np.tile(FEATURES, (6, 1))
    )


@pytest.mark.parametrize("form", ["s{i},{},{},{}\n", "{i},{},{},{}\n"])
@pytest.mark.parametrize("labels", [["Total"], ["SUM:"], ["Grand Total"], ["Mean", "Std", "Max"]])
@pytest.mark.parametrize("states", [9, 300])
def test_summaries_under_a_table_are_no_states(tmp_path, capsys, form, labels, states):
    lines = table(form, "id,a,b,c\n").splitlines()[: 1 + states] + [
        f"{label},90,80,70" for label in labels
    ]
    np.testing.assert_array_equal(read(tmp_path / "x.csv", "\n".join(lines)), FEATURES[:states])
    assert f"left out line {len(lines)} " in capsys.readouterr().err


def test_a_label_that_stands_further_up_names_a_state(tmp_path):
    text = table("s{i},{},{},{}\n").replace("s7,", "max,")
    np.testing.assert_array_equal(read(tmp_path / "x.csv", text), FEATURES)


def test_collapsed_features_are_not_taken_for_their_own_mean(tmp_path):
    for features in (np.full((20, 3), 0.1), 1000 + 1e-3 * FEATURES):
        np.savetxt(tmp_path / "x.csv", features)
        np.testing.assert_array_equal(next(formats.read(tmp_path / "x.csv").blocks()), features)


def test_a_state_under_the_header_may_count_up(tmp_path):
    assert read(tmp_path / "x.csv", "name,a,b\ns,0,1\nt,0.5,2\n").tolist() == [[0, 1], [0.5, 2]]


def test_the_theory_refuses_ambiguous_commas_too(tmp_path):
    (tmp_path / "r.csv").write_text("5\n1,000\n7\n")
    with pytest.raises(UserError, match="decimals or thousands"):
        checks.read_array(tmp_path / "r.csv", 3, vector=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table() + "1,2\n", "Line 301 of X does not line up"),
        (table() + "1,2,3,4\n", "Line 301 of X does not line up"),
        (table(top="1.5,2.5\n"), "Line 1 of X does not line up"),
        # Not taken for a header.
        (table(top="1.5,oops,2.5\n"), "Line 1 of X has 'oops' in column 2"),
        (table(top=",,2.5\n"), "Line 1 of X has no value in column 1"),
        (table() + "1,,3\n", "Line 301 of X has no value in column 2"),
        (table() + "1,2,nan\n", "Line 301 of X has 'nan' in column 3"),
        (table() + "#N/A,2,3\n", "'#N/A' in column 1"),  # not taken for a comment
        (table("{},{},{},NA\n"), "'NA' in column 4"),  # not taken for labels
        (TABLES["decimal comma"] + "1.234;1;1\n", "decimal comma"),
        ("1,234\t5\n7\t12,000\n", "decimals or thousands"),
        ("1,000;2,500\n3;4\n", "decimals or thousands"),
        ('"1,000",7\n3,4\n', "decimals or thousands"),
        ("1,000,2.5\n2,500,3.5\n", "a mark for thousands"),
        (table("{};{};{};1.234,5\n").replace("0.", "0,"), "a mark for thousands"),
        (table("{i},{},{},{}\n"), "Column 1 of X counts the rows"),
        (table("{},{j}50,{},{}\n", "a,n,b,c\n"), "Column 2 of X counts the rows"),
        (table(top="a,b,Mean\n"), "Column 3 of X is called 'Mean'"),
        (table(top="time,b,c\n"), "Column 1 of X is called 'time'"),
        (
            table("s{i},{},{},{}\n").replace("s7,", "Subtotal,"),
            "Line 8 of X is labelled 'Subtotal'",
        ),
        (
            table() + "{:.4f},{:.4f},{:.4f}".format(*FEATURES.sum(0)),
            "Row 301 of the 301 in X is the sum",
        ),
        (
            table() + "{},{},{}\n1,1,1".format(*FEATURES.mean(0)),
            "Row 301 of the 302 in X is the mean",
        ),
        ("0,1\n1,0\n1,0\n", "--header_lines 1 for names, or --header_lines 0"),
        ("a,b,c\n", "no rows of numbers"),
        ("1,2\0\n", "is not text"),
    ],
    ids=lambda value: value[-20:].strip().replace("\0", ""),
)
def test_bad_tables(coherl, tmp_path, text, message):
    path = tmp_path / "x.csv"
    path.write_text(text)
    assert message in coherl("probe", path, status=2).err.replace(str(path), "X")


def test_doubts_about_a_table_are_said_and_can_be_settled(coherl, probed, tmp_path):
    path = tmp_path / "x.csv"
    path.write_text(table("{i},{},{},{},{j}\n", "step,a,b,c,reward\n") + ",,,,\n")
    said = coherl("probe", path, "--skip_columns", "reward").err
    assert "without column 1 (an index)" in said
    assert "1, from line 302 on" in said
    assert probed(path, "--skip_columns", 1, "reward") == EXPECTED
    assert (
        "Did you mean reward?" in coherl("probe", path, "--skip_columns", "rewards", status=2).err
    )
    assert "no rows of numbers" in coherl("probe", path, "--header_lines", 2**64, status=2).err
    path.write_text("0,1\n1,0\nTrue,False\n")
    assert [probed(path, "--header_lines", lines)["rank"] for lines in (0, 1)] == [2, 1]


def test_a_table_of_many_batches(tmp_path):
    features = np.random.default_rng(0).normal(size=(450, 40))
    with gzip.open(tmp_path / "x.tsv.gz", "wt", compresslevel=1) as file:
        np.savetxt(file, features, delimiter="\t")
    np.testing.assert_array_equal(next(formats.read(tmp_path / "x.tsv.gz").blocks()), features)


def test_a_file_and_its_page_need_neither_jax_nor_the_emulator(tmp_path):
    # Whose page imports all that any does, and draws nothing.
    np.save(tmp_path / "x.npy", 0 * FEATURES)
    code = (
        "import sys; from coherl.cli import main; status = main(['probe', 'x.npy', '--out', 'x.html']);"
        "print(status, {'jax', 'ale_py', 'gymnasium', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).endswith(
        "0 set()\n"
    )
