/* What a vendor's file gives the library, and what it may use. */
#ifndef NPU_RUNTIME_H
#define NPU_RUNTIME_H

#include "view.h"

/* One loaded copy of a compiled file. */
typedef struct {
    const npu_part *part;
    const char *path, *library, *chip;
    int core;         /* The one to run on. -1 leaves that to the runtime. */
    int cores;        /* How many share one run. */
    int takes_floats; /* Pictures may hold other values than bytes. */
    int times_layers;

    /* The runtime fills these in, and the views hold until it closes. */
    npu_view *inputs, *outputs;
    char version[128];
    double megahertz; /* If it knows the clock. */
    void *own;
} npu_context;

typedef struct {
    int (*open)(npu_context *);
    int (*run)(npu_context *);
    void (*close)(npu_context *);              /* Also after an open that failed. */
    const char *(*layer_table)(npu_context *); /* Of the last run. May be, or give, NULL. */
    /* For a runtime that logs some failures and returns 0: how such a line begins. */
    const char *error_mark;
} npu_runtime;

extern const npu_runtime npu_vendor;

typedef struct {
    const char *name;
    void *pointer; /* To the pointer to the function. */
    int is_optional;
} npu_call;

#define NPU_CALL(table, name) {#name, &(table).name, 0}
#define NPU_OPTIONAL_CALL(table, name) {#name, &(table).name, 1}

/* Finds the calls in the program itself, if it was linked with them, or else in the library.
 * The list ends with an entry that has no name. */
int npu_find_calls(const char *library, const npu_call *calls);

/* Sets npu_error(), and returns -1. */
int npu_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Fails unless a vendor's call returned 0. */
int npu_check(const char *call, int status);
/* Fails unless the file has as many inputs and outputs as the bundle. */
int npu_check_counts(const npu_context *context, int inputs, int outputs);
/* The port that the compiled file calls by this name, and its view. NULL if there is none. */
const npu_port *npu_port_named(const npu_context *context, const char *name, int is_input,
                               npu_view **view);
/* Fails, since the file has this port in another form than the bundle knows. */
int npu_mismatch(const npu_context *context, const npu_port *port);

/* Zeroed. These set npu_error() when they return NULL. */
void *npu_allocate(size_t count, size_t size);
/* A zero follows the last byte. */
uint8_t *npu_read_file(const char *path, size_t *size);

#endif
