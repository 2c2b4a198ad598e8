/* Several contexts, each with a thread. Frames go to them in turn, so they come back in order. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { MOST_CONTEXTS = 64 };

typedef struct {
    npu_model *model;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum { IDLE, BUSY, CLOSING } state;
    npu_frame frame;
    char error[1024];
} worker;

struct npu_pool {
    int count, oldest, pending;
    worker workers[];
};

static int process(worker *self)
{
    const npu_answer *answers;
    if (npu_set_frame(self->model, 0, &self->frame) || npu_run(self->model))
        return -1;
    return self->model->part->decoder_count ? npu_get_answers(self->model, &answers) : 0;
}

static void set_state(worker *self, int state)
{
    pthread_mutex_lock(&self->lock);
    self->state = state;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

/* Returns the state that follows. */
static int wait_while(worker *self, int state)
{
    pthread_mutex_lock(&self->lock);
    while ((int)self->state == state)
        pthread_cond_wait(&self->changed, &self->lock);
    state = self->state;
    pthread_mutex_unlock(&self->lock);
    return state;
}

static void *work(void *argument)
{
    worker *self = argument;
    while (wait_while(self, IDLE) == BUSY) {
        int status = process(self);
        snprintf(self->error, sizeof self->error, "%s", status < 0 ? npu_error() : "");
        set_state(self, IDLE);
    }
    return NULL;
}

static int start(worker *self, const char *folder, const npu_options *options, int core)
{
    if (!(self->model = npu_open_on(folder, options, core, 0)))
        return -1;
    const npu_part *part = self->model->part;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    if (part->input_count != 1 || !part->inputs[0].is_picture)
        npu_fail("A pool is for a model that takes one picture, and carries no state.");
    else if (pthread_create(&self->thread, NULL, work, self))
        npu_fail("Cannot start a thread for the pool.");
    else
        return 0;
    npu_close(self->model);
    return -1;
}

npu_pool *npu_pool_open(const char *folder, const npu_options *options, int contexts)
{
    int cores = npu_bundle_of(options)->chip_cores;
    /* On one core, a second context prepares and decodes while the first one runs. */
    contexts = contexts ? contexts : cores > 1 ? cores : 2;
    if (contexts < 1 || contexts > MOST_CONTEXTS) {
        npu_fail("A pool has from 1 to %d contexts, not %d.", MOST_CONTEXTS, contexts);
        return NULL;
    }
    npu_pool *pool = npu_allocate(1, sizeof *pool + (size_t)contexts * sizeof(worker));
    for (; pool && pool->count < contexts; pool->count++) {
        int core = cores > 1 ? pool->count % cores : -1;
        if (start(&pool->workers[pool->count], folder, options, core)) {
            npu_pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

void npu_pool_close(npu_pool *pool)
{
    for (int i = 0; pool && i < pool->count; i++)
        wait_while(&pool->workers[i], BUSY);
    for (int i = 0; pool && i < pool->count; i++) {
        worker *self = &pool->workers[i];
        set_state(self, CLOSING);
        pthread_join(self->thread, NULL);
        pthread_cond_destroy(&self->changed);
        pthread_mutex_destroy(&self->lock);
        npu_close(self->model);
    }
    free(pool);
}

int npu_pool_room(const npu_pool *pool)
{
    return pool->count - pool->pending;
}

int npu_pool_submit(npu_pool *pool, const npu_frame *frame)
{
    if (!npu_pool_room(pool))
        return npu_fail("The pool is full. Take a result with npu_pool_next first.");
    worker *self = &pool->workers[(pool->oldest + pool->pending++) % pool->count];
    self->frame = *frame;
    set_state(self, BUSY);
    return 0;
}

npu_model *npu_pool_next(npu_pool *pool)
{
    if (!pool->pending) {
        npu_fail("The pool has no frame. Submit one first.");
        return NULL;
    }
    worker *self = &pool->workers[pool->oldest];
    pool->oldest = (pool->oldest + 1) % pool->count;
    pool->pending--;
    wait_while(self, BUSY);
    if (!*self->error)
        return self->model;
    npu_fail("%s", self->error);
    return NULL;
}
