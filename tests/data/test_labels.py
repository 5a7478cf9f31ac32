import unicodedata

import pytest

from tensorcore.data.imagenet import infer_imagenet_label
from tensorcore.data.labels import LabelFile, class_name
from tests.data.samples import fuzz_reader

EXPECTED_LABELS = {"a.JPEG": 0, "café au lait, 2.jpg": 999, "7.png": 1}
CLEAN_TEXT = "a.JPEG 0\ncafé au lait, 2.jpg 999\n7.png 1\n"
CSV_TEXT = 'a.JPEG,0\n"café au lait, 2.jpg",999\n7.png,1\n'
FILE_VARIANTS = {
    "clean": CLEAN_TEXT,
    "crlf and bom": "\ufeff" + CLEAN_TEXT.replace("\n", "\r\n"),
    "old mac": CLEAN_TEXT.replace("\n", "\r"),
    "utf-16": CLEAN_TEXT.encode("utf-16"),
    "blank lines and a comment": "# from 2012\n\n" + CLEAN_TEXT.replace("\n", "  \n\n").rstrip(),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_TEXT),
    "header": "file label\n" + CLEAN_TEXT,
    "commas": CSV_TEXT,
    "title, header and empty rows": "My labels,\nfilename,class\n" + CSV_TEXT + ",\n,\n",
    "tabs": "a.JPEG\t0\ncafé au lait, 2.jpg\t999\n7.png\t1",
    "semicolons and floats": "sep=;\nimage;label\na.JPEG;0,0\ncafé au lait, 2.jpg;9.99E+02\n7.png;1\n",
    "pandas": ',path,label\n5,a.JPEG,0\n6,"café au lait, 2.jpg",999\n7,7.png,1\n',
    "pandas, header=False": '0,a.JPEG,0\n1,"café au lait, 2.jpg",999\n2,7.png,1\n',
    "pandas, numbered columns": ',0,1\n7,a.JPEG,0\n3,"café au lait, 2.jpg",999\n5,7.png,1\n',
    "class names": "a.JPEG Tench\ncafé au lait, 2.jpg toilet tissue\n7.png goldfish, Carassius auratus\n",
    "class names and no extensions": 'file,y\na,tench\n"café au lait, 2",toilet_paper\n7,goldfish\n',
    "columns that agree": 'a.JPEG,0,tench\n"café au lait, 2.jpg",999,n15075141\n7.png,1,goldfish\n',
    "label first": "0 a.JPEG\n999 café au lait, 2.jpg\n1 7.png\n",
    "more columns": "file\twidth\tlabel\na.JPEG\t5\t0\ncafé au lait, 2.jpg\t5\t999\n7.png\t5\t1",
    "wordnet": "a.JPEG n01440764\ncafé au lait, 2.jpg n15075141\n7.png n01443537\n",
    "kaggle": 'ImageId,PredictionString\na,n01440764 1 2 3 4 n01440764 5 6 7 8 \n"café au lait, 2",n15075141 1 2 3 4\n'
    "7,n01443537 1 2 3 4\n",
    "other directories": "C:\\data\\a.jpg 0\n./café au lait, 2.jpg 999\nval/7.png 1\n",
}


def make_label_file(tmp_path, content, **options):
    (tmp_path / "labels.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return LabelFile(tmp_path / "labels.txt", **options)


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_variant_yields_the_same_labels(tmp_path, variant):
    file = make_label_file(tmp_path, FILE_VARIANTS[variant])
    assert {name: file.label(name, "/photos/") for name in EXPECTED_LABELS} == EXPECTED_LABELS
    assert file.label("other.jpg") is None


@pytest.mark.parametrize("heading", ["label", "category", "answer"])
@pytest.mark.parametrize("values", [[None, 281, 1, 207], [None, "tabby", "goldfish", "golden retriever"]])
@pytest.mark.parametrize("index_variant", ["default", "shuffled", "reset", "saved twice"])
def test_pandas_row_indices_are_not_labels(tmp_path, heading, values, index_variant):
    pandas = pytest.importorskip("pandas")
    names = ["w.jpg", "x.jpg", "y.jpg", "z.jpg"]
    path = tmp_path / "labels.csv"
    frame = pandas.DataFrame({"file": names, heading: values})
    frame = {"shuffled": frame.iloc[[2, 0, 3, 1]], "reset": frame.reset_index()}.get(index_variant, frame)
    frame.to_csv(path)
    if index_variant == "saved twice":
        pandas.read_csv(path).to_csv(path)
    assert list(map(LabelFile(path).label, names)) == [None, 281, 1, 207]


def test_directories_disambiguate_equal_file_names(tmp_path):
    file = make_label_file(tmp_path, "cats/1.jpg 281\ndogs/1.jpg 207\n")
    assert [file.label(name) for name in ("val/cats/1.jpg", "dogs/1.jpg", "fish/1.jpg")] == [281, 207, None]
    assert file.label("1.jpg", "/data/dogs/") == 207
    with pytest.raises(ValueError, match="several files"):
        file.label("1.jpg")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("490\n361\n171\n", "not class indices"),
        ("a.jpg 1\nb.jpg 1000\n", "line 2 has class 1000"),
        ("a.jpg -1\n", "outside 0 to 999"),
        ("a.jpg 1\nb.jpg\n", "line 2 needs"),
        ("a.jpg cat\nb.jpg 2\n", "line 1 has 'cat'"),
        ("a.jpg 1.5\n", "line 1 has '1.5'"),
        ("a.jpg n00000001\n", "not one of ImageNet's"),
        ("a.jpg 1\na.jpg 2\n", "an earlier line"),
        ("a.jpg,1,2\n", "several columns"),
        ("281,a.jpg,640\n", "several columns"),
        ("file,breed,width\na.jpg,mongrel,640\n", "several columns"),
        ("file,class,target\na.jpg,1,1\nb.jpg,2,3\n", "several columns could be the label on line 3"),
        (",file,width,label\n0,a.jpg,640,cat\n", "line 2 has 'cat'"),
        ("0,a.jpg,cat\n1,b.jpg,dog\n", "line 1 has 'cat'"),
        (",file\n0,a.jpg\n1,b.jpg\n", "line 2 needs"),
        ("a.jpg crane\n", "'crane', which identifies none of 1000 classes uniquely"),
        ("é.jpg 1\n".encode("latin1"), "save it as UTF-8"),
        pytest.param("a" * 5000, "over the limit", id="long line"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        make_label_file(tmp_path, content)


def test_smaller_head_accepts_only_its_indices(tmp_path):
    for content in ("a.jpg 10", "a.jpg n01440764", "a.jpg tench"):
        with pytest.raises(ValueError, match="line 1"):
            make_label_file(tmp_path, content, classes=10)


@pytest.mark.parametrize(
    "content",
    [
        "a.jpg goldfish\nb.jpg live oak\nc.jpg 1\n",
        "file,species\na,goldfish\nb,live oak\nc,1\n",
        "a.jpg,2,goldfish\nb.jpg,0,live oak\nc.jpg,1,elm\n",
    ],
    ids=["spaces", "no extensions", "columns that agree"],
)
def test_class_names_replace_imagenet_names(tmp_path, content):
    file = make_label_file(tmp_path, content, classes=["live oak", "elm", "goldfish"])
    assert list(map(file.label, ["a.jpg", "b.jpg", "c.jpg"])) == [2, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg tench", "matches 0 of the model's class names"),
        ("a.jpg elm", "matches 2 of the model's class names"),
        ("a.jpg 4", "outside 0 to 3"),
        ("a.jpg,oak,ash", "several columns"),
    ],
)
def test_invalid_label_is_rejected_with_class_names(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        make_label_file(tmp_path, content, classes=["oak", "elm", "elm", "ash"])


def test_labels_are_inferred_from_imagenet_paths():
    paths = [
        "val/n15075141/x.jpg",
        "n01443537_10.JPEG",
        "val/ILSVRC2012_val_00000001.JPEG",
        "cat.jpg",
        "n00000001/x.jpg",
    ]
    assert list(map(infer_imagenet_label, paths)) == [999, 1, 65, None, None]
    assert class_name(1) == "goldfish"


def test_official_imagenet_label_files(test_data, tmp_path):
    directory = test_data / "imagenet"
    official_rows = [line.split() for line in (directory / "val_map.txt").read_text().splitlines()]
    file = LabelFile(directory / "val_map.txt")
    assert all(infer_imagenet_label(name) == file.label(name) == int(label) for name, label in official_rows)
    assert not file.contradicts_imagenet()

    wordnet_ids = [line.split()[0] for line in (directory / "synset_words.txt").read_text().splitlines()]
    assert [infer_imagenet_label(f"{id}/x.jpg") for id in wordnet_ids] == list(range(1000))

    devkit_path = directory / "ILSVRC2012_validation_ground_truth.txt"
    with pytest.raises(ValueError, match="not class indices"):
        LabelFile(devkit_path)
    devkit_rows = "\n".join(
        f"{row[0]} {id}" for row, id in zip(official_rows[:20], devkit_path.read_text().split(), strict=False)
    )
    assert make_label_file(tmp_path, devkit_rows).contradicts_imagenet()


@pytest.mark.parametrize("variant", ["clean", "pandas", "kaggle"])
def test_fuzzed_label_files(tmp_path, variant):
    fuzz_reader(LabelFile, tmp_path / "labels.txt", FILE_VARIANTS[variant].encode(), 500)
