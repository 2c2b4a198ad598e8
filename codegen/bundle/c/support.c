/* Errors, memory, files, and the loading of a vendor's library. */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "runtime.h"

static __thread char last_error[1024];

const char *npu_error(void)
{
    return last_error;
}

int npu_fail(const char *format, ...)
{
    char message[sizeof last_error]; /* An argument may be the last error itself. */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    strcpy(last_error, message);
    return -1;
}

int npu_check(const char *call, int status)
{
    return status ? npu_fail("%s returned %d.", call, status) : 0;
}

int npu_check_counts(const npu_context *context, int inputs, int outputs)
{
    const npu_part *part = context->part;
    if (inputs == part->input_count && outputs == part->output_count)
        return 0;
    return npu_fail("%s has %d inputs and %d outputs, not %d and %d. Use the file of the bundle"
                    " that this program was built from.",
                    context->path, inputs, outputs, part->input_count, part->output_count);
}

const npu_port *npu_port_named(const npu_context *context, const char *name, int is_input,
                               npu_view **view)
{
    const npu_part *part = context->part;
    const npu_port *ports = is_input ? part->inputs : part->outputs;
    for (int i = 0; i < (is_input ? part->input_count : part->output_count); i++) {
        *view = (is_input ? context->inputs : context->outputs) + i;
        if (!strcmp(ports[i].stored_name, name))
            return &ports[i];
    }
    npu_fail("%s has the unknown tensor '%s'. Use the file of the bundle that this program was"
             " built from.",
             context->path, name);
    return NULL;
}

int npu_mismatch(const npu_context *context, const npu_port *port)
{
    return npu_fail("%s does not have '%s' in a known type and the expected shape. Use the file of"
                    " the bundle that this program was built from.",
                    context->path, port->tensor.name);
}

void *npu_allocate(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        npu_fail("There is no memory for %zu times %zu bytes.", count, size);
    return memory;
}

uint8_t *npu_read_file(const char *path, size_t *size)
{
    struct stat facts;
    uint8_t *bytes = NULL;
    FILE *file = fopen(path, "rb");
    if (!file || fstat(fileno(file), &facts)) {
        npu_fail("Cannot read %s: %s.", path, strerror(errno));
    } else if (!S_ISREG(facts.st_mode)) {
        npu_fail("Cannot read %s: it is not a plain file.", path);
    } else if ((bytes = npu_allocate((size_t)facts.st_size + 1, 1))) {
        *size = fread(bytes, 1, (size_t)facts.st_size, file);
    }
    if (file)
        fclose(file);
    return bytes;
}

int npu_find_calls(const char *library, const npu_call *calls)
{
    void *found;
    memcpy(&found, calls[0].pointer, sizeof found);
    if (found)
        return 0;
    void *handle = dlopen(NULL, RTLD_NOW);
    if (!handle || !dlsym(handle, calls[0].name))
        handle = dlopen(library, RTLD_NOW | RTLD_GLOBAL);
    if (!handle)
        return npu_fail("Cannot load the NPU's runtime: %s. Run this on the board, with the folder"
                        " of %s in LD_LIBRARY_PATH.",
                        dlerror(), library);
    for (const npu_call *call = calls; call->name; call++)
        if (!call->is_optional && !dlsym(handle, call->name))
            return npu_fail("%s has no %s. Install a newer one.", library, call->name);
    for (const npu_call *call = calls; call->name; call++) {
        found = dlsym(handle, call->name);
        memcpy(call->pointer, &found, sizeof found);
    }
    return 0;
}
