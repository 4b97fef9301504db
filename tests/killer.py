"""Run a command to its end, and then again and again under SIGKILL. Forking spares each try the imports."""

import json
import multiprocessing
import random
import sys
import time

import regraft


def main(command, data, folder, kills, settings):
    run, moments = getattr(regraft, command), random.Random(0)
    for name in ("warm-up", "unbroken"):
        started = time.perf_counter()
        run(data, out=f"{folder}/{name}", **settings)
    seconds, finished = time.perf_counter() - started, 0

    def exit_code(limit):
        own = settings | {"out": f"{folder}/killed-{finished}", "resume": True}
        child = multiprocessing.get_context("fork").Process(target=run, args=[data], kwargs=own)
        child.start()
        child.join(limit)
        child.kill()
        child.join()
        return child.exitcode

    while kills:
        code = exit_code(moments.uniform(0, seconds))
        assert code <= 0
        kills, finished = kills - (code < 0), finished + (code == 0)
    assert exit_code(200) == 0


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
