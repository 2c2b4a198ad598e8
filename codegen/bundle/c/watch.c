/* Some runtimes log a failure and return 0. This reads their log while a model loads. */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "model.h"

/* A pipe and a thread, since a board may have no folder that can be written to. */
typedef struct {
    const char *mark;
    int stream, original, ends[2];
    pthread_t thread;
    char error[400];
} listener;

/* Passes each line on, and keeps the first that has the mark. */
static void *relay(void *argument)
{
    listener *self = argument;
    char line[sizeof self->error];
    size_t length = 0;
    for (int is_over = 0, is_open = 1; !is_over;) {
        char byte = 0;
        if (read(self->ends[0], &byte, 1) < 0 && errno == EINTR)
            continue;
        is_over = !byte; /* Not the pipe's end, since a child process may keep that open. */
        line[length] = byte;
        length += !is_over;
        if (is_over || byte == '\n' || length == sizeof line - 1) {
            line[length] = 0;
            is_open = is_open && write(self->original, line, length) >= 0;
            if (!*self->error && !strncmp(line, self->mark, strlen(self->mark)))
                memcpy(self->error, line, strcspn(line, "\n"));
            length = 0;
        }
    }
    return NULL;
}

static void release(const listener *self)
{
    close(self->original);
    close(self->ends[0]);
    close(self->ends[1]);
}

static int start(listener *self)
{
    self->ends[0] = self->ends[1] = -1;
    self->original = dup(self->stream);
    if (self->original < 0 || pipe(self->ends) ||
        pthread_create(&self->thread, NULL, relay, self)) {
        release(self);
        return 0;
    }
    dup2(self->ends[1], self->stream);
    return 1;
}

static void stop(listener *self)
{
    dup2(self->original, self->stream);
    while (write(self->ends[1], "", 1) < 0 && errno == EINTR)
        continue;
    pthread_join(self->thread, NULL);
    release(self);
}

int npu_watch(const char *mark, int (*work)(npu_model *), npu_model *model)
{
    listener out = {.mark = mark, .stream = STDOUT_FILENO};
    listener errors = {.mark = mark, .stream = STDERR_FILENO};
    fflush(stdout);
    int hears_out = start(&out), hears_errors = start(&errors);
    int status = work(model);
    fflush(stdout);
    if (hears_out)
        stop(&out);
    if (hears_errors)
        stop(&errors);

    const char *error = *out.error ? out.error : errors.error;
    if (status && *error)
        return npu_fail("%s The runtime logged: %s", npu_error(), error);
    if (*error)
        return npu_fail("The runtime returned 0, but logged: %s. If the self-test passes with"
                        " NPU_IGNORE_LOG=1 in the environment, keep that set.",
                        error);
    return status;
}
