"""Run a command to its end, and then again and again under SIGKILL. Forking spares each try the imports."""

import json
import multiprocessing
import random
import sys
import time

import regraft

command, data, folder, kills, settings = json.loads(sys.argv[1])
run, moments = getattr(regraft, command), random.Random(0)
for name in ("warm-up", "unbroken"):
    started = time.perf_counter()
    run(data, out=f"{folder}/{name}", **settings)
seconds, finished = time.perf_counter() - started, 0
while True:
    own = settings | {"out": f"{folder}/killed-{finished}", "resume": True}
    child = multiprocessing.get_context("fork").Process(target=run, args=[data], kwargs=own)
    child.start()
    child.join(moments.uniform(0, seconds) if kills else 200)
    child.kill()
    child.join()
    if child.exitcode > 0 or (child.exitcode == 0 and not kills):
        sys.exit(child.exitcode)
    kills, finished = kills - (child.exitcode < 0), finished + (child.exitcode == 0)
    if kills < 0:
        sys.exit("The last try hung.")
