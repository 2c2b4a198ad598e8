/* From a frame to an input's pixels: the very pixels that npuopt calibrated on. */
#ifndef NPU_PICTURE_H
#define NPU_PICTURE_H

#include "view.h"

enum { NPU_OVERSHOOT = 300 }; /* How far a colour from NV12 can lie outside 0 to 255. */

/* The size that the whole frame is resized to, and where its corner then lies on the input. */
typedef struct {
    int width, height, left, top;
} npu_placement;

/* The taps of the visible pixels of one axis. */
typedef struct {
    int start, count; /* On the input. */
    int taps;
    int32_t *places, *weights; /* `taps` for each pixel. */
} npu_axis;

typedef struct {
    const npu_preparation *how;
    const npu_port *port;
    const npu_view *view;
    int width, height, channels, colours; /* The input's. Colours are the channels but alpha. */
    int is_plain;                         /* Its rows are bytes as they are, pixel by pixel. */
    uint64_t levels[4][256];              /* Each byte of each channel, as the input stores it. */
    int32_t light[256];                   /* What each Y of NV12 adds to a colour. */
    uint8_t bytes[NPU_OVERSHOOT + 256 + NPU_OVERSHOOT]; /* Clips a colour. */

    /* What follows is for one size and format of frame. */
    npu_frame frame;
    npu_placement placement;
    npu_axis across, down;
    int is_read_in_place; /* If not, the needed columns of a row are converted first. */
    int column_count;
    int32_t *columns, *held, *sums; /* `held` says which of the frame's rows are in `rows`. */
    uint8_t *converted, *line, *canvas;
    void *rows;
    uint8_t *memory;
    size_t room;
} npu_picture;

void npu_picture_open(npu_picture *picture, const npu_preparation *how, const npu_port *port,
                      const npu_view *view);
void npu_picture_close(npu_picture *picture);
int npu_picture_fill(npu_picture *picture, const npu_frame *frame);

/* Works out the placement and the taps for a size of frame, and lays out the memory. */
int npu_picture_plan(npu_picture *picture, const npu_frame *frame);

/* What element `index` of an input is to hold, for a value from before mean and std. */
static inline double npu_normalized(const npu_port *port, const npu_view *view, size_t index,
                                    double value)
{
    if (!port->mean || view->normalizes)
        return value;
    size_t channel = index / port->run % port->means;
    return ((float)value - port->mean[channel]) / port->std[channel];
}

#endif
