"""--split-host: moving a head or a tail that does not suit the NPU into a model of its own."""
