# `make` builds the library libnpu.a and the program `run`.
# For a board: make CC=aarch64-linux-gnu-gcc
# With a vendor's static library: make RUNTIME=path/to/it.a

CFLAGS ?= -O3 -Wall -Wextra
# Fused multiply-adds would move the resize's weights by a bit.
COMPILE = $(CC) -std=c99 -ffp-contract=off -fPIC -pthread $(CPPFLAGS) $(CFLAGS)
LIBRARY = $(patsubst %.c,%.o,$(wildcard *.c))
PROGRAM = $(patsubst %.c,%.o,$(wildcard program/*.c))
ifdef RUNTIME
LINKED = -rdynamic -Wl,--whole-archive $(RUNTIME) -Wl,--no-whole-archive
endif
ifeq ($(origin AR),default)
AR = $(shell $(CC) -print-prog-name=ar)
endif

run: $(PROGRAM) libnpu.a
	$(COMPILE) $(LDFLAGS) $^ $(LINKED) $(LDLIBS) -ldl -lm -o $@

libnpu.a: $(LIBRARY)
	rm -f $@
	$(AR) rcs $@ $^

%.o: %.c $(wildcard *.h program/*.h) flags
	$(COMPILE) -c $< -o $@

# Another compiler or other flags rebuild everything.
flags: FORCE
	@echo '$(COMPILE) $(RUNTIME)' | cmp -s - $@ || echo '$(COMPILE) $(RUNTIME)' > $@

clean:
	rm -f run libnpu.a flags $(LIBRARY) $(PROGRAM)

.PHONY: clean FORCE
