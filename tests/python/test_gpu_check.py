"""scripts/gpu-check, rehearsed on the simulated GPU."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

import gpu_check

ROOT = Path(__file__).resolve().parents[2]
TPCC = ROOT / "build" / "tpcc"
WITH_SIM = ROOT / "scripts" / "with-sim"
STEP = "training step, gpt2"


def write_script(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)
    return path


def run(*command, **variables):
    return subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)


class Order(unittest.TestCase):
    def test_all_of_tpcc_is_timed_before_any_peer(self):
        titles = list(gpu_check.all_steps())
        ours = [place for place, title in enumerate(titles) if title.startswith("tpcc")]
        theirs = [place for place, title in enumerate(titles) if title.startswith("Peer")]
        self.assertLess(max(ours), min(theirs))


class Rehearsal(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        built = run(WITH_SIM, "true")
        if built.returncode:
            raise unittest.SkipTest(built.stderr)

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.report = self.folder / "report.md"

    def command(self, only, *flags, before_tpcc=""):
        """Kernels come from the tests' cache, and `before_tpcc` can plant a fault."""
        cache = f"export TPCC_CACHE_DIR='{ROOT}/build/kernel-cache'"
        tpcc = write_script(self.folder / "tpcc", cache, before_tpcc, f"exec '{TPCC}' \"$@\"")
        script = [sys.executable, ROOT / "bench" / "gpu_check.py", tpcc]
        return [WITH_SIM, *script, "--report", self.report, "--only", only, *flags]

    def expect(self, status, command, **variables):
        done = run(*command, **variables)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return self.report.read_text()

    def test_heads_of_128_real_text_and_decoding_are_covered(self):
        report = self.expect(0, self.command("Decoding against|(tpcc's|eager).*heads of 128"))
        for title in ("training step", "kernels", "training on real text", "decoding", "Peer eager"):
            self.assertIn(f"{title}, a Llama with heads of 128: passed", report)
        self.assertIn("Decoding against the processor: passed", report)
        self.assertRegex(report, r"attention.*\b128\b")

    def test_qwens_shapes_are_timed_in_bf16_and_fp8(self):
        report = self.expect(0, self.command("FP8 against|tpcc in (bf16|FP8), Qwen2.5-0"))
        self.assertIn("FP8 against the processor: passed", report)
        for way in ("bf16", "FP8"):
            self.assertIn(f"tpcc in {way}, Qwen2.5-0.5B's shape: passed", report)
        self.assertIn("cuda:sm_86 has no FP8", self.expect(0, self.command("FP8"), TPCC_SIM_SM="86"))

    def test_any_fallback_fails(self):
        for variable, value, warning in [
            ("TPCC_SIM_LT", "0", "a much slower kernel"),
            ("TPCC_SIM_LT", "1", "a kernel of its own"),
            ("TPCC_SIM_LT_BROKEN", "1", "failed to launch"),
        ]:
            report = self.expect(1, self.command(STEP), **{variable: value})
            self.assertIn("gpt2-124m: FAILED", report)
            self.assertIn(warning, report)

    def test_a_fallback_fails_conformance_too(self):
        one_case = "case $2 in */model-mlp | */model-mlp/*) ;; */cases/*) exit ;; esac"
        command = self.command("autocast none", before_tpcc=one_case)
        self.expect(0, command)
        self.assertIn("a much slower kernel", self.expect(1, command, TPCC_SIM_LT="0"))

    def test_results_outlive_a_kill(self):
        hang = (
            f"[ $1 = generate ] && echo $$ >'{self.folder}/new' && mv '{self.folder}/new' '{self.folder}/pid'"
        )
        command = self.command("(training step|decoding), gpt2", before_tpcc=f"{hang} && exec sleep 100")
        variables = os.environ | {"TMPDIR": str(self.folder)}
        with subprocess.Popen(list(map(str, command)), env=variables, stdout=subprocess.DEVNULL) as check:
            while not (self.folder / "pid").exists() and check.poll() is None:
                time.sleep(0.05)
            check.kill()
        os.kill(int((self.folder / "pid").read_text()), signal.SIGKILL)
        report = self.report.read_text()
        self.assertIn("ms a step", report)
        self.assertTrue(report.endswith("tpcc's decoding, gpt2-124m: "), report)

    def test_a_step_that_hangs_is_ended(self):
        hang = "echo so far; exec sleep 100"
        report = self.expect(3, self.command(STEP, "--seconds", 1, before_tpcc=hang))
        self.assertRegex(report, re.compile("Machine: FAILED.*took over.*so far", re.DOTALL))

    def test_tpcc_is_shown_the_wheels_of_this_python(self):
        site = self.folder / "site"
        (site / "nvidia").mkdir(parents=True)
        code = (
            f"import sys; sys.path[:0] = [{str(site)!r}, {str(ROOT / 'bench')!r}]; import gpu_session; "
            "print(gpu_session.environment_for_tpcc()['PYTHONPATH'])"
        )
        self.assertIn(str(site), run(sys.executable, "-S", "-c", code).stdout.strip().split(os.pathsep))

    def test_a_machine_that_cannot_build_runs_what_was_packed_from_its_sources(self):
        tree = self.folder / "tree"
        sources = re.search(r"[(](.*)[)]", (ROOT / "scripts" / "folders.sh").read_text())[1].split()
        for folder in ("scripts", "bench", "models", *sources):
            shutil.copytree(ROOT / folder, tree / folder)
        (tree / "build-gpu").mkdir()
        shutil.copy(TPCC, tree / "build-gpu")
        script, path = tree / "scripts" / "gpu-check", f"{self.folder}/bin:{os.environ['PATH']}"
        write_script(self.folder / "bin" / "cmake", "exit 0")
        self.assertEqual(run(script, "--pack", PATH=path).returncode, 0)
        self.assertTrue(list(tree.glob("build/portable/libcjson*")))

        shutil.rmtree(tree / "build-gpu")
        write_script(self.folder / "bin" / "cmake", "exit 1")
        command = [WITH_SIM, script, "--report", self.report, "--only", "Machine"]
        sim = str(ROOT / "build" / "sim")
        self.assertIn("Machine: passed", self.expect(0, command, PATH=path, TPCC_SIM=sim))
        (tree / "base" / "new.c").touch()
        stale = run(*command, PATH=path, TPCC_SIM=sim)
        self.assertEqual(stale.returncode, 3)
        self.assertIn("packed from other sources", stale.stderr)
