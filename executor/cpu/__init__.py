"""The CPU back end."""

import os


def num_threads():
    return 2


def set_num_threads(n):
    pass


def warm_up():
    return False


def release_memory():
    pass


def finish_loading():
    pass


def forget_threads():
    pass


def stop_threads():
    pass


def run(program, inputs, threads):
    return program.interpret(inputs), False


def run_call(call, inputs, threads):
    return call.run(*inputs), False
