import pytest

from xcompat.reporting.privacy import Identity, scrubbed

NOBODY = Identity()


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (r"C:\Users\Alice\sd\a.dll", r"~\sd\a.dll"),
        (r"'c:\\users\\Alice\\a.dll'", r"'~\\a.dll'"),
        (r"\\?\D:\Users\ALICE~1\a.dll", r"\\?\~\a.dll"),
        (r"C:\Users\Mary O'Neil (work)\a.dll", r"~\a.dll"),
        (r'File "C:\Users\Mary Smith", line 1', 'File "~", line 1'),
        (r"C:\\Users\\J\u00fcrgen\\a.dll", r"~\\a.dll"),
        (r"C:\Users\张伟\a.dll", r"~\a.dll"),
        (r"C:\Users\bob is full", "~ is full"),
        (r"C:\Users\bob;D:\Users\eve\bin", r"~;~\bin"),
        ("C:/Users/Alice/a.dll", "~/a.dll"),
        ("file:///C%3A%5CUsers%5CAlice%5Ca.dll", "file:///~%5Ca.dll"),
        ("/mnt/c/Users/Alice B/a.so", "~/a.so"),
        ("/c/Users/Alice/a.so:/Users/bob/lib", "~/a.so:~/lib"),
        (r"\/home\/alice\/a.so", r"~\/a.so"),
        (r"\\wsl.localhost\Ubuntu\home\alice\a.so", r"\\HOST\Ubuntu~\a.so"),
        ("in /home/alice. See /root/.cache and /var/home/a/x", "in ~. See ~/.cache and ~/x"),
        ("/home/alice/x: denied to Alice; /data/alice/y", "~/x: denied to USER; /data/USER/y"),
        ("/tmp/torchinductor_max/a /run/media/max/disk", "/tmp/torchinductor_USER/a /run/media/USER/disk"),
        ("GPU=0 ; hostname=DESKTOP-1A2B ; desktop-1a2b:12 [0]", "GPU=0 ; hostname=HOST ; HOST:12 [0]"),
        (r"open \\nas\models\a.bin", r"open \\HOST\models\a.bin"),
        ("root@box.example:~$ python", "USER@HOST:~$ python"),
    ],
)
def test_another_machines_names_are_found_by_their_places(text, clean):
    assert scrubbed(text, NOBODY) == clean


@pytest.mark.parametrize(
    "text",
    [
        "free@GLIBC_2.2.5 and f@plt",
        r"zluda_dnn\\src\\lib.rs",
        "/usr/root/x /rooted /homework/x",
        "Invalid host: pointer",
    ],
)
def test_look_alikes_are_kept(text):
    assert scrubbed(text, NOBODY) == text


def test_this_machines_names_go_wherever_they_stand():
    me = Identity(("Jürgen",), ("tower7.lab.example",), (r"E:\profiles\jb",))
    texts = [
        r"JÜRGEN, J\u00fcrgen, J%C3%BCrgen",
        "tower7.lab.example, TOWER7",
        "/mnt/e/profiles/jb/x e:/profiles/jb",
    ]
    assert scrubbed(texts, me) == ["USER, USER, USER", "HOST, HOST", "~/x ~"]
    assert scrubbed({"/home/al/x.so": "/scratch/Jürgen"}, me) == {"~/x.so": "/scratch/USER"}


@pytest.mark.parametrize(
    "name", ["root", "a", "conv", "cuda", "torch", "nvidia", "cudnn", "user", "12", "conv2d"]
)
def test_an_ordinary_name_mangles_nothing(broken, name):
    me = Identity((name,), (name,), (f"/home/{name}", "/"))
    words = "the root cause: a conv2d conv in site-packages/nvidia/cudnn, torch on cuda:0, user error 12"
    assert scrubbed([broken, words, f"/home/{name}/x"], me) == [broken, words, "~/x"]


def test_a_host_that_is_named_after_its_card_leaves_the_card_its_name(broken):
    assert scrubbed(broken, Identity(hosts=("h200",))) == broken


@pytest.mark.parametrize("options", [[], ["--html"], ["--json"], ["--diff"], ["--diff", "--json"]])
def test_no_format_leaks(report, healthy, broken, monkeypatch, options):
    monkeypatch.setenv("USER", "wilhelmina")
    monkeypatch.setenv("COMPUTERNAME", "ZAUBERBERG")
    secret = r"C:\Users\Quentin Zorn\x.dll of wilhelmina on zauberberg for Quentin"
    broken["environment"]["libraries"][0]["path"] = secret
    broken["environment"]["findings"] = [{"id": "x", "problem": secret, "fix": secret}]
    for result in broken["results"]:
        result.update(detail=secret, stderr=secret)
    out = report(*options, *[healthy] * ("--diff" in options), broken).out.lower()
    assert "x.dll of user on host" in out
    assert [name for name in ("quentin", "zorn", "wilhelmina", "zauberberg") if name in out] == []


def test_secrets_and_serial_numbers_leave_a_report():
    texts = [
        "HF_TOKEN=abc via https://quentin:pw@proxy.example/ for quentin",
        "GPU-8f6d1c2e-3a4b-4c5d-9e8f-0a1b2c3d4e5f and GPU-1f2e3d4c5b6a7988, GPU-accelerated",
    ]
    assert scrubbed(texts, NOBODY) == [
        "HF_TOKEN=SECRET via https://USER@HOST/ for USER",
        "GPU-UUID and GPU-UUID, GPU-accelerated",
    ]
