import pytest

from raysegda.data.classes import read_classes
from raysegda.errors import InputError

NAMES = ["sky", "traffic light"]
COLOURS = [(70, 130, 180), (250, 170, 30)]


def read(tmp_path, content, name="classes.txt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    classes = read_classes(tmp_path / name)
    return classes.names, classes.encoding.mask_values(len(classes.names))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("\ufeffsky \r\ntraffic light\t\r\n\r\n", [0, 1]),
        ("sky\rtraffic\xa0light\r", [0, 1]),
        ("__ignore__\nsky\ntraffic light", [0, 1]),
        ("Pixel Value, Class\n0, sky\n1, traffic light", [0, 1]),
        ('"Nr";"Klasse"\n7;"traffic light"\n;\n3;"sky"', [3, 7]),
        ("1 sky\n2 traffic light", [1, 2]),
        ("1. sky\n2. traffic light", [1, 2]),
        ("1: sky\n2: traffic light\n255: ignore", [1, 2]),
        ("1 = sky\n2 = traffic light", [1, 2]),
        ("name id\nsky 4\ntraffic light 9", [4, 9]),
        ("__ignore__\t-1\nsky\t0\ntraffic light\t255", [0, 255]),
        ("70 130 180\tsky\n250 170 30 traffic light\n0 0 0\tVoid", COLOURS),
        ("name,r,g,b\nsky,70,130,180\ntraffic light,250,170,30", COLOURS),
        ("sky,70,130,180\ntraffic light,250,170,30\nTotal,32,30,210", COLOURS),
        ("sep=;\nclass;hex;note\nsky;#4682b4;up\ntraffic light;#faaa1e;pole", COLOURS),
        ("b,g,r,name,note\n180,130,70,sky,up\n30,170,250,traffic light,pole", COLOURS),
        ("sky (70, 130, 180)\ntraffic light #FAAA1E", COLOURS),
        ("# label:color_rgb:parts:actions\nsky:70,130,180::\ntraffic light:250,170,30::", COLOURS),
    ],
)
def test_stated_values_are_read(tmp_path, text, values):
    assert read(tmp_path, text) == (NAMES, values)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "nc: 2\nnames: [sky, traffic light]"),
        ("data.yml", "names:\n  1: traffic light\n  0: sky"),
        ("classes.json", '{"traffic light": 1, "sky": 0}'),
    ],
)
def test_yaml_and_json_lists(tmp_path, name, text):
    assert read(tmp_path, text, name) == (NAMES, [0, 1])


@pytest.mark.parametrize(
    "names", [["none", "grade 1", "grade 2"], ["road", "2 wheeler", "person, rider"]]
)
def test_numbers_in_names_are_no_values(tmp_path, names):
    assert read(tmp_path, "\n".join(names)) == (names, [0, 1, 2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sky\n\nroad", "empty line"),
        (b"\nsky\nroad", "empty line"),
        (b"sky\nsky", "twice"),
        (b"sky = 1\nroad", "repeats a value"),
        (b"sky = #ff0000\nroad = 3", "mixes colours and numbers"),
        (b"sky = (300, 0, 0)\nroad = #000000", "cannot read"),
        (b"sky = -1\nroad", "cannot read"),
        (b"sky = 128 64 128\nroad = 0 0 0", "Separate"),
        (b"# names\nsky\nroad", "not a class name"),
        (b"Class names\nsky\nroad", "seems to be a heading"),
        (b"Streets\n0 sky\n1 road", "line 1: 'Streets' is not a name and a value"),
        (b"sky,70,,180\nroad,128,64,128\ncar,0,0,142", "line 1: 'sky,70,,180' is not a name"),
        (b"0,sky,up\n1,road,down", "after an equals sign"),
        (b"sky,70,130,180,0\nroad,128,64,128,1", "unclear which"),
        (b"a.jpg 0\nb.jpg 1", "not a class name"),
        ("sky\nroad".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_classes_file_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)
