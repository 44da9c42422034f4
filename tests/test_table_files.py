import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmlab import open_dataset, read_table

RANDOM = np.random.default_rng(0)
CLEAN = pd.DataFrame(
    {
        "height": RANDOM.normal(1.7, 0.1, 40).round(2),
        "visits": RANDOM.integers(0, 9, 40),
        "town": ["Oslo", "São Paulo"] * 20,
    }
)
CSV = CLEAN.to_csv(index=False)
HEADER, BODY = CSV.split("\n", 1)
TOTAL = f"{CLEAN.height.sum()},{CLEAN.visits.sum()},Total\n"
MEAN = f"{CLEAN.height.mean()},{CLEAN.visits.mean()},Mean\n"
TOWN_FIRST = CLEAN.iloc[:, ::-1].to_csv(index=False)
MIXED = CLEAN.assign(member=RANDOM.random(40) < 0.5, joined=pd.date_range("2020-01-25", periods=40, unit="us"))


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "T.CSV").write_bytes(text.encode())
        return read_table(tmp_path / "T.CSV", **options)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        MIXED.to_csv(index=False, sep=";", decimal=","),
        MIXED.to_csv(index=False, sep="\t", date_format="%d.%m.%Y"),
        MIXED.to_csv(index=False, sep="|", date_format="%m/%d/%Y %H:%M"),
        MIXED.to_csv(index=False, sep=" "),
        MIXED.to_csv(quoting=1),
        "\ufeff" + MIXED.to_csv(index=False, lineterminator="\r\n"),
        "\nSurvey 2026\n\n" + MIXED.to_csv(index=False),
        "Survey,,,,\n,,,,\n" + MIXED.to_csv(index=False) + ",,,,\n\n",
        MIXED.to_csv(index=False).replace(",", " , ").replace("True", "TRUE"),
        MIXED.to_csv(index=False).replace("\n", ",\n"),
    ],
    ids=range(10),
)
def test_common_layouts_give_the_same_table(read_text, text):
    pd.testing.assert_frame_equal(read_text(text), MIXED)


def test_every_format_gives_the_same_data(tmp_path):
    numbers = CLEAN.iloc[:, :2].set_axis(["0", "1"], axis=1)
    numbers.to_parquet(tmp_path / "t.parquet")
    numbers.to_excel(tmp_path / "t.xlsx", index=False, startrow=1, startcol=1)
    for name in ("t.csv", "t.data", "t.csv.gz", "t.tsv.bz2", "t.data.xz"):
        numbers.to_csv(tmp_path / name, header=False, index=False)
    np.savetxt(tmp_path / "t.dat", numbers, fmt="%8.2f")
    for file in tmp_path.iterdir():
        pd.testing.assert_frame_equal(read_table(file), numbers, check_dtype=False, check_exact=True)
        assert len(open_dataset(file).train) == 36


def test_excel_keeps_types_and_refuses_a_smaller_first_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"Notes": ["See the next sheet"]}).to_excel(workbook, sheet_name="Notes", index=False)
        MIXED.to_excel(workbook, sheet_name="Data", index=False)
    with pytest.raises(ValueError, match=r"\['Notes', 'Data'\].*sheet_name="):
        read_table(tmp_path / "t.xlsx")
    for sheet_name in ("Data", 1):
        pd.testing.assert_frame_equal(read_table(tmp_path / "t.xlsx", sheet_name=sheet_name), MIXED)


def test_adult_layout_has_no_header_and_missing_text(tmp_path):
    text = "39, State-gov, 77516, <=50K\n50, ?, 83311, >50K\n38, State-gov, 215646, <=50K\n\n"
    (tmp_path / "adult.csv.xz").write_bytes(lzma.compress(text.encode()))
    columns = [[39, 50, 38], ["State-gov", None, "State-gov"], [77516, 83311, 215646], ["<=50K", ">50K", "<=50K"]]
    expected = pd.DataFrame(dict(zip("0123", columns, strict=True)))
    pd.testing.assert_frame_equal(read_table(tmp_path / "adult.csv.xz"), expected)
    named = read_table(tmp_path / "adult.csv.xz", names=list("abcd"))
    pd.testing.assert_frame_equal(named, expected.set_axis(list("abcd"), axis=1))


@pytest.mark.parametrize(
    "text, expected",
    [
        ("name,city,c\nbob,Oslo,\nann,Rome,\neve,Oslo,3\n", {"name": ["bob", "ann", "eve"], "c": [None, None, 3]}),
        ("a,c,genres\n1,2,Action|Drama\n3,4,Action|Drama\n", {"a": [1, 3], "genres": ["Action|Drama"] * 2}),
        ("a,b\n?,1\n***,2\n#DIV/0!,NA\n1.5,−4\n", {"a": [None, None, None, 1.5], "b": [1, 2, None, -4]}),
        ("code,sign\nNA,-\nNone,+\nNO,***\n", {"code": ["NA", "None", "NO"], "sign": ["-", "+", "***"]}),
        ("full name\nAnn Lee\nBob Ray\n", {"full name": ["Ann Lee", "Bob Ray"]}),
        ("a;b\n7.804;1.5\n8.125;2.25\n", {"a": [7.804, 8.125]}),
        ("zip,a\n01234,1\n10115,2\n", {"zip": pd.Categorical(["01234", "10115"])}),
        ("a,b\n1,true\n2,\n", {"b": pd.array([True, None], dtype="boolean")}),
        (
            "a\n2024-01-01T01:00+01:00\n2024-07-01T02:00+02:00\n",
            {"a": pd.to_datetime(["2024-01", "2024-07"], utc=True)},
        ),
    ],
)
def test_cells_keep_their_values(read_text, text, expected):
    pd.testing.assert_frame_equal(read_text(text)[list(expected)], pd.DataFrame(expected))


@pytest.mark.parametrize("names", [["2019", "2020", "country"], ["0", "1", "2"]])
def test_names_can_be_numbers(read_text, names):
    expected = CLEAN.set_axis(names, axis=1)
    pd.testing.assert_frame_equal(read_text(expected.to_csv(index=False)), expected)


@pytest.mark.parametrize(
    "text, message, options, expected",
    [
        ("height\n6,10\n7,25\n", "line 1 .*sep=';'", {"sep": ";"}, {"height": [6.1, 7.25]}),
        ("a,b\n1.5,2.5,3.5\n4.5,5.5,6.5\n", "line 1 .*index_col=0", {"index_col": 0}, {"a": [2.5, 5.5]}),
        ("alter;gehalt\n20;7.804\n21;950\n", "'7.804'.*line 2.*thousands", {"thousands": "."}, {"gehalt": [7804, 950]}),
        ("alter;gehalt\n20;7.804\n21;950\n", "decimal='.'", {"decimal": "."}, {"gehalt": [7.804, 950]}),
        ('a,b\n1,"1,200"\n2,30\n', "'1,200' in column 'b', line 2", {"thousands": ","}, {"b": [1200, 30]}),
        ("a;b\n1,5;1.234,5\n", "thousands=", {"thousands": "."}, {"a": [1.5], "b": [1234.5]}),
        ("a\n1\n\n2\nunknown\n", "'unknown' in column 'a', line 5", {"na_values": "unknown"}, {"a": [1, 2]}),
        ("a\n$5\n$6\n", "dtype=", {"dtype": {"a": str}}, {"a": ["$5", "$6"]}),
        ("a,b\nm,s\n1,2\n3,4\n", "'m' in column 'a', line 2", {"skiprows": [1]}, {"a": [1, 3]}),
        ("a,a ,c\n1,2,3\n", "two columns 'a'", {"names": list("abc"), "header": 0}, {"b": [2]}),
        ("id,400,410\nx,1,2\ny,3,4\n", "line 1.*header=0", {"header": 0}, {"400": [1, 3]}),
        ("unknown,3,x\n1,2,x\n4,5,y\n", "header=None", {"header": None, "na_values": "unknown"}, {"1": [3, 2, 5]}),
        ("p,x\ne,x\np,b\n", "header=None", {"header": None}, {"0": ["p", "e", "p"]}),
        ("Exported,today\na,b,c\n1,2,3\n", "skiprows=", {"skiprows": 1}, {"c": [3]}),
        ("d\n01/02/2024\n", "'01/02/2024'.*dayfirst=", {"dayfirst": True}, {"d": [pd.Timestamp("2024-02-01")]}),
        ("d\n01/02/2024\n", "line 2", {"dayfirst": False}, {"d": [pd.Timestamp("2024-01-02")]}),
        (CSV + TOTAL, "line 42 is the total", {"nrows": 40}, CLEAN),
        (f"{HEADER}\n{TOTAL}{BODY}", "line 2 is the total", {"skiprows": [1]}, CLEAN),
        (CSV + MEAN + TOTAL, "line 43 is the total", {"nrows": 40}, CLEAN),
        (CSV + TOTAL + MEAN, "line 42 is the total", {"nrows": 40}, CLEAN),
        (TOWN_FIRST + ",".join(TOTAL.strip().split(",")[::-1]) + "\nSource: x\n", "line 42 is", {"nrows": 40}, CLEAN),
        (TOWN_FIRST + "\nSource: census\n", "line 43 has only its first cell", {"nrows": 40}, CLEAN),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_ambiguous_file_is_refused_and_the_named_option_settles_it(read_text, text, message, options, expected):
    with pytest.raises(ValueError, match=message):
        read_text(text)
    table = read_text(text, **options)[list(expected)].reset_index(drop=True)
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected), check_dtype=False)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("t.csv", CSV.encode("cp1252"), "not UTF-8.*encoding="),
        ("t.csv", b"", "empty"),
        ("t.csv", (CSV + BODY * 6 + "1,2,Oslo,4\n").encode(), "line 282"),
        ("t.csv.gz", gzip.compress(CSV.encode())[:-20], "t.csv.gz"),
        ("t.csv.bz2", bz2.compress(CSV.encode())[:-20], "t.csv.bz2"),
        ("t.xlsx", CSV.encode(), "t.xlsx"),
    ],
    ids=range(6),
)
def test_unreadable_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        open_dataset(tmp_path / name)


def test_options_reach_pandas(tmp_path):
    (tmp_path / "t.csv").write_bytes(CSV.encode("cp1252"))
    table = read_table(tmp_path / "t.csv", encoding="cp1252", usecols=["visits", "town"])
    pd.testing.assert_frame_equal(table, CLEAN[["visits", "town"]])


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_dtype_option_leaves_other_columns_detected(tmp_path, name):
    table = pd.DataFrame({"a": ["1", "2"], "zip": ["01", "10"], "day": ["01/02/2024"] * 2, "x": [1.5, None]})
    (table.to_csv if name == "t.csv" else table.to_excel)(tmp_path / name, index=False)
    expected = table.assign(zip=table.zip.astype("category"), day=pd.to_datetime(["2024-02-01"] * 2))
    pd.testing.assert_frame_equal(read_table(tmp_path / name, dtype={"a": str}, dayfirst=True), expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.integers(1, 4), st.sampled_from(",;\t| "), st.booleans())
def test_numbers_equal_those_of_read_csv_bit_for_bit(tmp_path_factory, seed, column_count, separator, has_header):
    """A run's fingerprint covers its values, so a file must keep giving the same ones."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(30, column_count)) * 10.0 ** random.integers(-8, 8, column_count)
    file = tmp_path_factory.mktemp("table") / "t.csv"
    pd.DataFrame(values).add_prefix("x").to_csv(file, sep=separator, header=has_header, index=False)
    expected = pd.read_csv(file, sep=separator, header=0 if has_header else None)
    np.testing.assert_array_equal(read_table(file), expected)


def test_numpy_file_runs_no_code(tmp_path):
    np.save(tmp_path / "t.npy", np.array([print], dtype=object))
    with pytest.raises(ValueError, match="plain numbers"):
        open_dataset(tmp_path / "t.npy")


def test_digit_codes_keep_the_fingerprint_that_a_format_1_run_recorded(tmp_path):
    file = tmp_path / "codes.csv"
    file.write_text("zip,x\n" + "".join(f"{index % 5:05d},{index**0.5}\n" for index in range(40)))
    as_numbers, as_codes = (open_dataset(data) for data in (pd.read_csv(file), file))
    assert as_codes.to_codec_type("columns").fingerprint == as_numbers.to_codec_type("columns").fingerprint
    assert as_codes.examples(4).x["zip"].astype(str).str.len().eq(5).all()
