/* --benchmark: the time of each step in one context, and the frames a second of a pool. */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <glob.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "../json.h"
#include "program.h"

enum { VERSION = 1, CAMERA_WIDTH = 1920, CAMERA_HEIGHT = 1080 };
enum { PREPARE, INFER, DECODE, STEPS };
static const char *const STEP_NAMES[] = {"prepare", "infer", "decode"};

typedef struct {
    const benchmark_plan *plan;
    const npu_part *part;
    npu_frame frame; /* Without pixels if the model takes no picture. */
    double median[STEPS], mean[STEPS], one_rate, pool_rate, megahertz;
    int contexts;
    char governor[64], version[128];
    const char *layer_table;
} results;

static double milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void read_setting(const char *pattern, char *text, int room)
{
    glob_t found;
    *text = 0;
    if (glob(pattern, 0, NULL, &found))
        return;
    FILE *file = fopen(found.gl_pathv[0], "r");
    if (file && fgets(text, room, file))
        text[strcspn(text, "\n")] = 0;
    if (file)
        fclose(file);
    globfree(&found);
}

/* Straight after a run, since a governor lowers the clock of an idle NPU. */
static void read_clock(results *found, const npu_model *model)
{
    char hertz[64];
    read_setting("/sys/class/devfreq/*npu*/cur_freq", hertz, sizeof hertz);
    read_setting("/sys/class/devfreq/*npu*/governor", found->governor, sizeof found->governor);
    found->megahertz = *hertz ? atof(hertz) / 1e6 : model->context.megahertz;
    strcpy(found->version, model->context.version);
}

/* The self-test's inputs, so that those that are no frame hold what the model can take. */
static npu_model *open_filled(const results *found, int times_layers)
{
    const npu_part *part = found->part;
    npu_options options = found->plan->options;
    if (!part->sample) {
        npu_fail("The bundle has no inputs to time the model on.");
        return NULL;
    }
    array *arrays = read_arrays(joined(found->plan->folder, part->sample), part->input_count);
    for (int i = 0; arrays && !found->frame.pixels && i < part->input_count; i++)
        options.floats |= !holds_bytes(&arrays[i]);
    npu_model *model = arrays ? npu_open_on(found->plan->folder, &options, -1, times_layers) : NULL;
    for (int i = 0; model && i < part->input_count; i++) {
        int is_frame = found->frame.pixels && !i;
        int fits = arrays[i].tensor.count == part->inputs[i].tensor.count;
        if (!fits      ? npu_fail("%s is from another bundle.", part->sample)
            : is_frame ? npu_set_frame(model, 0, &found->frame)
                       : npu_write_input(model, i, &arrays[i].view)) {
            npu_close(model);
            model = NULL;
        }
    }
    free_arrays(arrays, part->input_count);
    return model;
}

static int do_step(npu_model *model, const npu_frame *frame, int step)
{
    const npu_answer *answers;
    if (step == PREPARE)
        return frame->pixels ? npu_set_frame(model, 0, frame) : 0;
    if (step == INFER)
        return npu_run(model);
    return model->part->decoder_count && npu_get_answers(model, &answers) < 0 ? -1 : 0;
}

static int time_one(results *found)
{
    size_t frames = (size_t)found->plan->frames;
    npu_model *model = open_filled(found, 0);
    double *times = model ? npu_allocate(STEPS * frames, sizeof *times) : NULL, total = 0;
    int failed = !times || npu_run(model); /* The first run is slow. */
    for (size_t i = 0; !failed && i < STEPS * frames; i++) {
        if (i % STEPS == PREPARE && npu_is_full(model))
            npu_reset(model);
        double start = milliseconds();
        failed = do_step(model, &found->frame, (int)(i % STEPS));
        times[i % STEPS * frames + i / STEPS] = milliseconds() - start;
    }
    for (size_t step = 0; !failed && step < STEPS; step++) {
        double *own = times + step * frames;
        qsort(own, frames, sizeof *own, by_value);
        found->median[step] = (own[(frames - 1) / 2] + own[frames / 2]) / 2;
        for (size_t i = 0; i < frames; i++)
            found->mean[step] += own[i] / (double)frames;
        total += found->mean[step];
    }
    if (!failed) {
        found->one_rate = 1000 / total;
        read_clock(found, model);
    }
    free(times);
    npu_close(model);
    return failed ? -1 : 0;
}

static int stream(npu_pool *pool, const npu_frame *frame, int count)
{
    for (int given = 0, taken = 0; taken < count; taken++) {
        for (; given < count && npu_pool_room(pool); given++)
            npu_pool_submit(pool, frame);
        if (!npu_pool_next(pool))
            return -1;
    }
    return 0;
}

static int time_pool(results *found)
{
    const benchmark_plan *plan = found->plan;
    if (found->part->input_count > 1 || !found->frame.pixels)
        return 0;
    npu_pool *pool = npu_pool_open(plan->folder, &plan->options, plan->contexts);
    if (!pool)
        return -1;
    found->contexts = npu_pool_room(pool);
    int count = plan->frames * found->contexts;
    int failed = stream(pool, &found->frame, found->contexts);
    double start = milliseconds();
    failed = failed || stream(pool, &found->frame, count);
    found->pool_rate = 1000.0 * count / (milliseconds() - start);
    npu_pool_close(pool);
    return failed ? -1 : 0;
}

static void write_json(const results *found, npu_writer *out)
{
    static const char *const FORMATS[] = {"rgb", "bgr", "nv12", "grey"};
    const npu_frame *frame = &found->frame;
    char picture[40];
    snprintf(picture, sizeof picture, "%dx%d %s", frame->width, frame->height,
             FORMATS[frame->format]);
    npu_put_number(out, "{\n \"version\": ", VERSION);
    npu_put_string(
        out, ",\n \"runner\": \"c\",\n \"on\": \"board\",\n \"chip\": ", npu_this_bundle.chip);
    npu_put_string(out, ",\n \"size\": ", npu_this_bundle.sizes[found->plan->options.size].name);
    npu_put_string(out, ",\n \"runtime\": ", *found->version ? found->version : NULL);
    npu_put_number(out, ",\n \"megahertz\": ", found->megahertz ? found->megahertz : NAN);
    npu_put_string(out, ",\n \"governor\": ", *found->governor ? found->governor : NULL);
    npu_put_string(out, ",\n \"frame\": ", frame->pixels ? picture : NULL);
    npu_put_number(out, ",\n \"frames\": ", found->plan->frames);
    npu_put_number(
        out, ",\n \"estimate_ms\": ", found->part->estimate_ms ? found->part->estimate_ms : NAN);
    for (int step = 0; step < STEPS; step++) {
        npu_put_string(out, step ? "},\n  " : ",\n \"steps\": {\n  ", STEP_NAMES[step]);
        npu_put_number(out, ": {\"median_ms\": ", found->median[step]);
        npu_put_number(out, ", \"mean_ms\": ", found->mean[step]);
    }
    npu_put_number(out, "}\n },\n \"frames_per_second\": ", found->one_rate);
    npu_put_number(out, ",\n \"contexts\": ", found->contexts ? found->contexts : NAN);
    npu_put_number(out,
                   ",\n \"pool_frames_per_second\": ", found->contexts ? found->pool_rate : NAN);
    npu_put_string(out, ",\n \"layer_table\": ", found->layer_table);
    npu_put(out, "\n}\n");
}

static int save(const results *found)
{
    const char *path = found->plan->file;
    char draft[4200];
    npu_writer out = {0};
    write_json(found, &out);
    out = (npu_writer){npu_allocate(out.length + 1, 1), out.length + 1, 0};
    if (!out.text)
        return -1;
    write_json(found, &out);
    snprintf(draft, sizeof draft, "%s.partial", path);
    FILE *file = fopen(draft, "w");
    int failed = !file || fputs(out.text, file) < 0;
    failed |= file && fclose(file);
    if (failed || rename(draft, path)) {
        failed = npu_fail("Cannot write %s: %s.", path, strerror(errno));
        remove(draft);
    }
    free(out.text);
    return failed;
}

/* In a context of its own, since timing the layers slows a run. */
static int save_with_layers(results *found)
{
    npu_model *model = npu_vendor.layer_table ? open_filled(found, 1) : NULL;
    if (model && !npu_run(model) && !npu_run(model))
        found->layer_table = npu_vendor.layer_table(&model->context);
    int status = save(found);
    npu_close(model);
    return status;
}

/* The test picture, stretched over a camera's frame, without colour. */
static uint8_t *camera_frame(const char *folder, npu_frame *frame)
{
    const int no_size[2] = {0};
    source test;
    int failed = read_source(&test, joined(folder, npu_this_bundle.test_picture), no_size);
    uint8_t *bytes = failed ? NULL : npu_allocate(CAMERA_WIDTH * CAMERA_HEIGHT / 2, 3);
    if (bytes)
        memset(bytes, 128, CAMERA_WIDTH * CAMERA_HEIGHT / 2 * 3);
    for (int i = 0; bytes && test.frame.format == NPU_RGB && i < CAMERA_WIDTH * CAMERA_HEIGHT;
         i++) {
        int x = i % CAMERA_WIDTH * test.frame.width / CAMERA_WIDTH;
        int y = i / CAMERA_WIDTH * test.frame.height / CAMERA_HEIGHT;
        bytes[i] = test.frame.pixels ? test.frame.pixels[3 * (y * test.frame.width + x) + 1] : 0;
    }
    free_source(&test);
    *frame = (npu_frame){NPU_NV12, CAMERA_WIDTH, CAMERA_HEIGHT, bytes, 0, NULL};
    return bytes;
}

int benchmark(const benchmark_plan *plan)
{
    results found = {.plan = plan, .part = npu_this_bundle.sizes[plan->options.size].parts};
    uint8_t *made_up = NULL;
    if (plan->picture)
        found.frame = plan->picture->frame;
    else if (found.part->inputs[0].is_picture &&
             !(made_up = camera_frame(plan->folder, &found.frame)))
        return -1;
    int failed = time_one(&found) || time_pool(&found);
    for (int step = 0; !failed && step < STEPS; step++)
        fprintf(said, "%-8s %.3g ms (mean %.3g)\n", STEP_NAMES[step], found.median[step],
                found.mean[step]);
    if (!failed)
        fprintf(said, "%.4g frames a second in one context\n", found.one_rate);
    if (!failed && found.contexts)
        fprintf(said, "%.4g frames a second in a pool of %d\n", found.pool_rate, found.contexts);
    failed = failed || save_with_layers(&found);
    if (!failed)
        fprintf(said, "`npuopt benchmark %s` shows these beside the estimate.\n", plan->file);
    free(made_up);
    return failed ? -1 : 0;
}
