callbacks = {}


def register_callback(name, function):
    callbacks[name] = function
