/* A loaded model: its inputs, its runs, its state and its answers. */
#define _POSIX_C_SOURCE 200809L
#include "model.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const npu_mapping NO_FRAME = {{1, 1}, {0, 0}, {0, 0}};
/* The vendors' libraries and the process's output are shared by all models. */
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

const npu_bundle *npu_bundle_of(const npu_options *options)
{
    return options && options->bundle ? options->bundle : &npu_this_bundle;
}

static const npu_part *chosen_part(const npu_options *options)
{
    const npu_bundle *bundle = npu_bundle_of(options);
    if (options->size < 0 || options->size >= bundle->size_count) {
        npu_fail("There is no size %d: they run from 0 to %d.", options->size,
                 bundle->size_count - 1);
        return NULL;
    }
    const npu_size *size = &bundle->sizes[options->size];
    if (options->part < 0 || options->part >= size->part_count) {
        npu_fail("There is no part %d: they run from 0 to %d.", options->part,
                 size->part_count - 1);
        return NULL;
    }
    if (!(options->threshold >= 0 && options->threshold <= 1 && options->iou >= 0 &&
          options->iou <= 1)) {
        npu_fail("The threshold and the IoU are from 0 to 1.");
        return NULL;
    }
    return &size->parts[options->part];
}

/* A failure that returns 0 comes of a type or a layout, so the first run shows it. */
static int load_and_try(npu_model *model)
{
    return npu_vendor.open(&model->context) || npu_vendor.run(&model->context) ? -1 : 0;
}

static int load(npu_model *model, const npu_options *options)
{
    const npu_part *part = model->part;
    npu_context *context = &model->context;
    size_t inputs = (size_t)part->input_count;
    if (access(model->path, R_OK))
        return npu_fail("Cannot read %s. Copy the whole bundle, and give its folder.", model->path);
    if (!(context->inputs = npu_allocate(inputs, sizeof(npu_view))) ||
        !(context->outputs = npu_allocate((size_t)part->output_count, sizeof(npu_view))) ||
        !(model->pictures = npu_allocate(inputs, sizeof(npu_picture))) ||
        !(model->is_set = npu_allocate(inputs, 1)))
        return -1;

    pthread_mutex_lock(&loading);
    int is_watched = npu_vendor.error_mark && !context->times_layers && !getenv("NPU_IGNORE_LOG");
    int status = is_watched ? npu_watch(npu_vendor.error_mark, load_and_try, model)
                            : npu_vendor.open(context);
    pthread_mutex_unlock(&loading);
    if (status)
        return -1;

    for (int i = 0; i < part->input_count; i++)
        if (part->inputs[i].is_picture)
            npu_picture_open(&model->pictures[i], &model->bundle->preparation, &part->inputs[i],
                             &context->inputs[i]);
    for (int i = 0; i < part->output_count; i++) {
        if (part->outputs[i].gives_integers) {
            context->outputs[i].scale = 1;
            context->outputs[i].zero_point -= part->outputs[i].own_zero_point;
        }
    }
    npu_reset(model);
    return npu_decoding_open(&model->decoding, part, context->outputs, options->threshold,
                             options->iou);
}

npu_model *npu_open_on(const char *folder, const npu_options *options, int core, int times_layers)
{
    static const npu_options DEFAULTS;
    options = options ? options : &DEFAULTS;
    const npu_part *part = chosen_part(options);
    size_t length = part ? strlen(folder) + strlen(part->file) + 2 : 0;
    npu_model *model = part ? npu_allocate(1, sizeof *model + length) : NULL;
    if (!model)
        return NULL;
    snprintf(model->path, length, "%s/%s", folder, part->file);
    model->bundle = npu_bundle_of(options);
    model->part = part;
    model->mapping = NO_FRAME;
    model->context = (npu_context){.part = part,
                                   .path = model->path,
                                   .core = core,
                                   .library = model->bundle->library,
                                   .chip = model->bundle->chip,
                                   .cores = model->bundle->cores,
                                   .takes_floats = options->floats,
                                   .times_layers = times_layers};
    if (!load(model, options))
        return model;
    npu_close(model);
    return NULL;
}

npu_model *npu_open(const char *folder, const npu_options *options)
{
    return npu_open_on(folder, options, -1, 0);
}

void npu_close(npu_model *model)
{
    if (!model)
        return;
    npu_decoding_close(&model->decoding);
    for (int i = 0; model->pictures && i < model->part->input_count; i++)
        npu_picture_close(&model->pictures[i]);
    pthread_mutex_lock(&loading);
    if (model->context.own)
        npu_vendor.close(&model->context);
    pthread_mutex_unlock(&loading);
    free(model->context.inputs);
    free(model->context.outputs);
    free(model->pictures);
    free(model->is_set);
    free(model);
}

/* The port of one of the inputs that the caller gives, or -1. */
static int given_port(const npu_model *model, int input)
{
    for (int i = 0, seen = 0; i < model->part->input_count; i++)
        if (!model->part->inputs[i].is_state && seen++ == input)
            return i;
    return npu_fail("The model has no input %d.", input);
}

const npu_tensor *npu_input(const npu_model *model, int index)
{
    int port = given_port(model, index);
    return port < 0 ? NULL : &model->part->inputs[port].tensor;
}

const npu_tensor *npu_output(const npu_model *model, int index)
{
    int exists = index >= 0 && index < model->part->output_count;
    return exists ? &model->part->outputs[index].tensor : NULL;
}

/* Answers are in the pixels of the first picture. */
static void note_frame(npu_model *model, int port, npu_mapping mapping)
{
    int first = 0;
    while (first < port && !model->part->inputs[first].is_picture)
        first++;
    if (first == port && model->part->inputs[port].is_picture)
        model->mapping = mapping;
    model->is_set[port] = 1;
}

int npu_set_frame(npu_model *model, int input, const npu_frame *frame)
{
    int port = given_port(model, input);
    if (port < 0)
        return -1;
    if (!model->part->inputs[port].is_picture)
        return npu_fail("'%s' is no picture. Give it an array.",
                        model->part->inputs[port].tensor.name);
    if (npu_picture_fill(&model->pictures[port], frame))
        return -1;
    npu_placement place = model->pictures[port].placement;
    double x = (double)frame->width / place.width, y = (double)frame->height / place.height;
    note_frame(model, port,
               (npu_mapping){{(float)x, (float)y},
                             {(float)(-place.left * x), (float)(-place.top * y)},
                             {frame->width, frame->height}});
    return 0;
}

int npu_write_input(npu_model *model, int index, const npu_view *values)
{
    const npu_port *port = &model->part->inputs[index];
    const npu_view *view = &model->context.inputs[index];
    int takes_bytes = view->normalizes && view->type == NPU_UINT8;
    int is_alike = view->type == values->type && view->scale == values->scale &&
                   view->zero_point == values->zero_point && (!port->mean || view->normalizes);
    if (is_alike && !view->is_strided && !values->is_strided) {
        memcpy(view->data, values->data, port->tensor.count * npu_type_size(view->type));
    } else {
        for (size_t i = 0; i < port->tensor.count; i++) {
            double value = npu_load(values, npu_offset(values, i));
            if (takes_bytes && !(value >= 0 && value <= 255 && value == rint(value)))
                return npu_fail("'%s' takes bytes, and was given %g. Open the model with `floats`"
                                " set.",
                                port->tensor.name, value);
            npu_store(view, npu_offset(view, i), npu_normalized(port, view, i, value));
        }
    }
    note_frame(model, index, NO_FRAME);
    return 0;
}

int npu_set_input(npu_model *model, int input, const void *values, npu_type type)
{
    int port = given_port(model, input);
    npu_view given = npu_plain_view((void *)values, type);
    return port < 0 ? -1 : npu_write_input(model, port, &given);
}

void npu_reset(npu_model *model)
{
    for (int i = 0; i < model->part->input_count; i++) {
        const npu_port *port = &model->part->inputs[i];
        const npu_view *view = &model->context.inputs[i];
        for (size_t j = 0; port->is_state && j < port->tensor.count; j++)
            npu_store(view, npu_offset(view, j), npu_normalized(port, view, j, 0));
        model->is_set[i] |= port->is_state;
    }
}

int npu_is_full(const npu_model *model)
{
    for (int i = 0; i < model->part->input_count; i++) {
        int most = model->part->inputs[i].most;
        if (most && npu_value(&model->context.inputs[i], 0) > most - 0.5)
            return 1;
    }
    return 0;
}

int npu_run(npu_model *model)
{
    const npu_part *part = model->part;
    model->has_run = 0;
    model->answer_count = -1;
    for (int i = 0; i < part->input_count; i++)
        if (!model->is_set[i])
            return npu_fail("The input '%s' was not given.", part->inputs[i].tensor.name);
    if (npu_is_full(model))
        return npu_fail("The cache is full. Call npu_reset.");
    if (npu_vendor.run(&model->context))
        return -1;
    for (int i = 0; i < part->input_count; i++)
        if (part->inputs[i].is_state &&
            npu_write_input(model, i, &model->context.outputs[part->inputs[i].source]))
            return -1;
    model->has_run = 1;
    return 0;
}

static int require_run(const npu_model *model)
{
    return model->has_run ? 0 : npu_fail("The model has not run.");
}

int npu_get_output(const npu_model *model, int output, float *values)
{
    const npu_tensor *tensor = npu_output(model, output);
    if (!tensor)
        return npu_fail("The model has no output %d.", output);
    if (require_run(model))
        return -1;
    for (size_t i = 0; i < tensor->count; i++)
        values[i] = npu_value(&model->context.outputs[output], i);
    return 0;
}

int npu_get_answers(npu_model *model, const npu_answer **answers)
{
    if (!model->part->decoder_count)
        return npu_fail("%s Read the raw outputs with npu_get_output.",
                        model->part->why_no_answers);
    if (require_run(model))
        return -1;
    if (model->answer_count < 0)
        model->answer_count = npu_decode(&model->decoding, model->mapping);
    *answers = model->decoding.answers;
    return model->answer_count;
}

int npu_infer(npu_model *model, const npu_frame *frame, const npu_answer **answers)
{
    return npu_set_frame(model, 0, frame) || npu_run(model) ? -1 : npu_get_answers(model, answers);
}

int npu_get_mask(npu_model *model, const npu_answer *answer, npu_mask *mask)
{
    return require_run(model) ? -1 : npu_decode_mask(&model->decoding, answer, mask);
}

size_t npu_json(const npu_model *model, const npu_answer *answers, int count, char *text,
                size_t room)
{
    return npu_write_json(model->part, answers, count, text, room);
}
