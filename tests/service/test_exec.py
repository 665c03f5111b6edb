"""`vacate exec`: any program as a stage, with a shell's manners."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from support import VACATE, alive, cli, wait_for

ALLOCATE = [sys.executable, "-c", "import simgpu; simgpu.allocate('3GiB')"]


def shell(script, *flags, **options):
    return cli("exec", *flags, "--", "sh", "-c", script, **options)


def test_arguments_pass_untouched_and_the_streams_are_the_commands_own():
    arguments = ["a b", "$HOME", "*", "; rm x", "--gpus", "", "é"]
    done = cli("exec", "--", "printf", "[%s]", *arguments)
    assert (done.stdout, done.stderr) == ("".join(f"[{one}]" for one in arguments), "")
    done = shell("cat; echo $A >&2", "--env", "A=b=c", input="piped in")
    assert (done.stdout, done.stderr) == ("piped in", "b=c\n")


@pytest.mark.parametrize(
    ("script", "code"), [("exit 0", 0), ("exit 42", 42), ("kill -TERM $$", 143), ("kill -9 $$", 137)]
)
def test_the_exit_code_is_the_commands(script, code):
    assert shell(script).returncode == code


def test_what_cannot_be_run_exits_as_in_a_shell():
    open("data", "w").close()
    codes = [
        cli("exec", *arguments).returncode for arguments in (["nonesuch"], ["./data"], ["--gpu-memory", "4", "true"])
    ]
    assert codes == [127, 126, 2]


def test_a_descriptor_from_the_shell_and_a_closed_pipe_behave():
    command = " ".join(VACATE)
    script = f"{command} exec -- cat <(echo inner); {command} exec -- yes | head -1; echo ${{PIPESTATUS[0]}}"
    assert subprocess.check_output(["bash", "-c", script], text=True) == "inner\ny\n141\n"


def test_a_daemon_is_ended_and_named(gpu):
    done = shell("setsid sleep 600 >/dev/null 2>&1 & echo $!")
    assert done.returncode == 0 and not alive(int(done.stdout)) and f"({done.stdout.strip()})" in done.stderr


def test_budgets_timeouts_and_unreleased_memory_have_their_own_codes(gpu):
    done = cli(
        "exec",
        "--gpu-memory",
        "2GiB",
        "--",
        sys.executable,
        "-c",
        "import support; support.hold('3GiB'); support.forever()",
    )
    assert done.returncode == 1 and "budget of 2 GiB" in done.stderr
    assert shell("sleep 600", "--timeout", "0.2").returncode == 124
    gpu.set(leak_bytes="all")
    done = cli("exec", "--release-timeout", "0.1", "--", *ALLOCATE)
    assert done.returncode == 3 and "3.29 GiB" in done.stderr
    assert cli("exec", "--release-timeout", "0.1", "--on-unreleased", "warn", "--", *ALLOCATE).returncode == 0


def test_it_exits_only_once_the_memory_is_back(gpu, program):
    gpu.set(hold_release=1)
    command = program([*VACATE, "exec", "--", *ALLOCATE])
    assert "waiting" in command.stderr.readline() and command.poll() is None
    gpu.set(hold_release=0)
    assert command.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_reaches_the_command_which_decides_what_follows(program, number):
    script = f"trap 'exit 9' {number.name[3:]}; echo ready; while :; do sleep 0.05; done"
    not_ignored = ["env", "--default-signal"]  # tests that run under nohup inherit an ignored SIGHUP
    command = program([*not_ignored, *VACATE, "exec", "--", "sh", "-c", script], start_new_session=True)
    assert command.stdout.readline() == "ready\n"
    command.send_signal(number)
    assert command.wait() == 9


def test_in_a_terminal_the_command_reads_it_and_gets_ctrl_c_once(program):
    code = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('hello', input(), flush=True); "
        "signal.sigwait([2]); print('extra:', bool(signal.sigtimedwait([2], 0.3)))"
    )
    outlet, inlet = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inlet)
    command = program(["setsid", "-cw", *VACATE, "exec", "--", sys.executable, "-c", code], **streams)
    seen = bytearray()
    os.write(outlet, b"there\n")
    wait_for(lambda: seen.extend(os.read(outlet, 1000)) or b"hello there" in seen)
    os.write(outlet, b"\x03")
    wait_for(lambda: seen.extend(os.read(outlet, 1000)) or b"extra: False" in seen or b"extra: True" in seen)
    assert b"extra: False" in seen and command.wait() == 0
    os.close(outlet)
    os.close(inlet)


def test_a_crash_is_tried_again():
    assert shell("test -e once || { touch once; kill -9 $$; }", "--retries", "1").returncode == 0
