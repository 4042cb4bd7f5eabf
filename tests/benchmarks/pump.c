/* The per-message loop of driver.py, in C so that the broker is what gets measured.
 *
 * It inherits sockets on which channel 1 is ready: confirms are on for the publisher, and the
 * consumers have the tags "0", "1" and so on. Message n is the number n followed by a fixed
 * pattern, so every delivery is checked for its place in line and byte for byte.
 * It prints the seconds that passed and the CPU seconds that it used.
 */
#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#define FRAME_HEAD 7
#define FRAME_END 0xCE
#define BODY_PER_FRAME (131072 - FRAME_HEAD - 1)
#define SERIAL 8 /* bytes of a body that hold its number */
#define READ_SIZE (1 << 20)
#define WRITE_SIZE (1 << 20) /* a batch is cut short once it is this large */
#define PATIENCE_MS 60000

enum { METHOD_FRAME = 1, HEADER_FRAME = 2, BODY_FRAME = 3 };
enum {
    CONNECTION_CLOSE = 10 << 16 | 50,
    CHANNEL_CLOSE = 20 << 16 | 40,
    BASIC_PUBLISH = 60 << 16 | 40,
    BASIC_RETURN = 60 << 16 | 50,
    BASIC_DELIVER = 60 << 16 | 60,
    BASIC_ACK = 60 << 16 | 80,
    BASIC_NACK = 60 << 16 | 120,
};

typedef unsigned long long count;

/* Bytes from `start` to `stop` are still to be sent, or still to be parsed. */
struct buffer { uint8_t *bytes; size_t capacity, start, stop; };
struct side { int socket; struct buffer incoming, outgoing; };

/* The job. With `copies` of 1, message n is for consumer n % consumers; else it is for all. */
static count messages, size, window, batch, delivery_mode, consumers, copies, keys;
static const char *exchange, *key_format;
static struct side publisher, consumer;
static uint8_t *pattern;

/* How far it has come. Every message up to `confirmed` is; `early` marks those beyond. */
static count published, confirmed, delivered, *due;
static bool *early;
static struct { count tag, consumer, filled; } arriving;

static _Noreturn void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    exit(1);
}

static count smaller(count a, count b) { return a < b ? a : b; }

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline count load(const uint8_t *from, int width) {
    count value = 0;
    for (int i = 0; i < width; i++) value = value * 256 + from[i];
    return value;
}

static inline uint8_t *store(uint8_t *to, int width, count value) {
    for (int i = width - 1; i >= 0; i--, value /= 256) to[i] = value % 256;
    return to + width;
}

static uint8_t *store_text(uint8_t *to, const char *text, size_t length) {
    *to = length;
    memcpy(to + 1, text, length);
    return to + 1 + length;
}

static uint8_t *room_for(struct buffer *buffer, size_t length) {
    if (buffer->stop + length > buffer->capacity) {
        buffer->capacity = 2 * (buffer->stop + length);
        if (!(buffer->bytes = realloc(buffer->bytes, buffer->capacity))) fail("out of memory");
    }
    return buffer->bytes + buffer->stop;
}

/* Sending */

/* Add a frame on channel 1, and return its payload for the caller to fill in. */
static uint8_t *add_frame(struct side *side, int type, size_t length) {
    uint8_t *frame = room_for(&side->outgoing, FRAME_HEAD + length + 1);
    side->outgoing.stop += FRAME_HEAD + length + 1;
    frame[FRAME_HEAD + length] = FRAME_END;
    return store(store(store(frame, 1, type), 2, 1), 4, length);
}

static void add_message(count number) {
    static char key[256];
    static size_t key_length;
    if (keys > 1 || number == 0) {
        snprintf(key, sizeof key, key_format, number % keys, number);
        key_length = strlen(key);
    }
    uint8_t *at = add_frame(&publisher, METHOD_FRAME, 9 + strlen(exchange) + key_length);
    at = store(store(at, 4, BASIC_PUBLISH), 2, 0);
    *store_text(store_text(at, exchange, strlen(exchange)), key, key_length) = 0;

    at = add_frame(&publisher, HEADER_FRAME, 15);
    at = store(store(at, 4, 60 << 16), 8, size);
    store(store(at, 2, 1 << 12), 1, delivery_mode);

    for (count offset = 0; offset < size; offset += BODY_PER_FRAME) {
        size_t length = smaller(size - offset, BODY_PER_FRAME);
        at = memcpy(add_frame(&publisher, BODY_FRAME, length), pattern + offset, length);
        if (offset == 0) store(at, SERIAL, number);
    }
}

/* Write what the socket will take, and say whether that was everything. */
static bool send_pending(struct side *side) {
    struct buffer *out = &side->outgoing;
    if (out->stop == 0) return true;
    ssize_t sent = send(side->socket, out->bytes + out->start, out->stop - out->start,
                        MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) fail("cannot write to the broker: %s", strerror(errno));
    if (sent > 0) out->start += sent;
    if (out->start < out->stop) return false;
    out->start = out->stop = 0;
    return true;
}

static void publish_up_to(count limit) {
    while (send_pending(&publisher) && published < limit) {
        count last = smaller(limit, published + batch);
        while (published < last && publisher.outgoing.stop < WRITE_SIZE) add_message(published++);
    }
}

/* Receiving */

static void on_confirm(count tag, bool multiple) {
    if (tag < 1 || tag > published) fail("confirm %llu came after %llu publishes", tag, published);
    if (multiple && tag > confirmed) confirmed = tag;
    for (early[tag] = true; early[confirmed + 1];) confirmed++;
}

static void on_method(const uint8_t *payload) {
    const uint8_t *fields = payload + 4;
    switch (load(payload, 4)) {
    case BASIC_ACK:
        on_confirm(load(fields, 8), fields[8] & 1);
        break;
    case BASIC_DELIVER:
        arriving.consumer = 0;
        for (int i = 1; i <= fields[0]; i++)
            arriving.consumer = arriving.consumer * 10 + (fields[i] - '0');
        if (arriving.consumer >= consumers) fail("a delivery came for an unknown consumer");
        arriving.tag = load(fields + 1 + fields[0], 8);
        break;
    case BASIC_NACK:
    case BASIC_RETURN:
        fail("the broker refused a message");
    case CHANNEL_CLOSE:
    case CONNECTION_CLOSE:
        fail("the broker closed with %llu %.*s", load(fields, 2), fields[2], fields + 3);
    }
}

static void on_header(const uint8_t *payload) {
    if (load(payload + 4, 8) != size)
        fail("a body has %llu bytes, not %llu", load(payload + 4, 8), size);
    arriving.filled = 0;
}

static void on_body(const uint8_t *payload, size_t length) {
    count *expected = &due[arriving.consumer];
    size_t skip = arriving.filled == 0 ? SERIAL : 0;
    if (length < skip || arriving.filled + length > size) fail("a body frame has the wrong size");
    if (skip && load(payload, SERIAL) != *expected)
        fail("message %llu came where %llu was due", load(payload, SERIAL), *expected);
    if (memcmp(payload + skip, pattern + arriving.filled + skip, length - skip))
        fail("message %llu is damaged", *expected);
    if ((arriving.filled += length) < size) return;
    *expected += copies == 1 ? consumers : 1;
    delivered++;
    *store(store(add_frame(&consumer, METHOD_FRAME, 13), 4, BASIC_ACK), 8, arriving.tag) = 0;
}

static void receive(struct side *side) {
    struct buffer *in = &side->incoming;
    ssize_t got = recv(side->socket, room_for(in, READ_SIZE), READ_SIZE, MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN) return;
    if (got <= 0)
        fail("the broker hung up after %llu confirms and %llu deliveries", confirmed, delivered);
    for (in->stop += got; in->stop - in->start >= FRAME_HEAD;) {
        const uint8_t *frame = in->bytes + in->start, *payload = frame + FRAME_HEAD;
        size_t length = load(frame + 3, 4);
        if (in->stop - in->start <= FRAME_HEAD + length) break;
        if (payload[length] != FRAME_END) fail("a frame does not end where it says");
        if (frame[0] == METHOD_FRAME) on_method(payload);
        if (frame[0] == HEADER_FRAME) on_header(payload);
        if (frame[0] == BODY_FRAME) on_body(payload, length);
        in->start += FRAME_HEAD + length + 1;
    }
    in->stop -= in->start;
    memmove(in->bytes, in->bytes + in->start, in->stop);
    in->start = 0;
}

/* The run. A side that the job lacks has the socket -1, which poll ignores. */

static count finished(void) {
    return smaller(publisher.socket < 0 ? messages : confirmed,
                   consumer.socket < 0 ? messages : delivered / copies);
}

static struct pollfd interest(const struct side *side) {
    return (struct pollfd){side->socket, side->outgoing.stop ? POLLIN | POLLOUT : POLLIN, 0};
}

static void run(void) {
    for (;;) {
        bool acks_are_out = send_pending(&consumer);
        if (acks_are_out && finished() == messages) return;
        if (publisher.socket >= 0) publish_up_to(smaller(messages, finished() + window));
        struct pollfd ready[] = {interest(&publisher), interest(&consumer)};
        if (poll(ready, 2, PATIENCE_MS) == 0)
            fail("nothing more came after %llu confirms and %llu deliveries", confirmed, delivered);
        if (ready[0].revents & ~POLLOUT) receive(&publisher);
        if (ready[1].revents & ~POLLOUT) receive(&consumer);
    }
}

int main(int argc, char **argv) {
    count *numbers[] = {&messages, &size, &window, &batch, &delivery_mode, &consumers, &copies, &keys};
    if (argc != 13) fail("run this through driver.py");
    publisher.socket = atoi(argv[1]);
    consumer.socket = atoi(argv[2]);
    exchange = argv[3];
    key_format = argv[4];
    for (int i = 0; i < 8; i++) *numbers[i] = strtoull(argv[5 + i], NULL, 10);
    if (size < SERIAL) fail("a body needs %d bytes or more", SERIAL);

    pattern = malloc(size);
    early = calloc(messages + 2, sizeof *early);
    due = calloc(consumers, sizeof *due);
    if (!pattern || !early || !due) fail("out of memory");
    for (count i = 0; i < size; i++) pattern[i] = i % 251;
    for (count i = 0; copies == 1 && i < consumers; i++) due[i] = i;

    double wall = seconds_on(CLOCK_MONOTONIC), cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    run();
    printf("%f %f\n", seconds_on(CLOCK_MONOTONIC) - wall, seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu);
}
