/* One of pump.c's connections: a socket on loopback, with TLS or without, and AMQP's frames. */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define FRAME_MAX 131072
#define FRAME_HEAD 7
#define FRAME_END 0xCE
#define READ_SIZE (1 << 20)
#define PATIENCE_MS 60000

enum { METHOD_FRAME = 1, HEADER_FRAME = 2, BODY_FRAME = 3 };
enum { /* A reply's number is its request's plus one. */
    CONNECTION_START = 10 << 16 | 10,
    CONNECTION_TUNE = 10 << 16 | 30,
    CONNECTION_OPEN = 10 << 16 | 40,
    CONNECTION_CLOSE = 10 << 16 | 50,
    CHANNEL_OPEN = 20 << 16 | 10,
    CHANNEL_CLOSE = 20 << 16 | 40,
    BASIC_QOS = 60 << 16 | 10,
    BASIC_CONSUME = 60 << 16 | 20,
    BASIC_PUBLISH = 60 << 16 | 40,
    BASIC_RETURN = 60 << 16 | 50,
    BASIC_DELIVER = 60 << 16 | 60,
    BASIC_ACK = 60 << 16 | 80,
    BASIC_NACK = 60 << 16 | 120,
    CONFIRM_SELECT = 85 << 16 | 10,
};

typedef unsigned long long count;

/* Bytes from `start` to `stop` are still to be sent, or still to be parsed. */
struct buffer { uint8_t *bytes; size_t capacity, start, stop; };
struct link { int socket; SSL *tls; struct buffer incoming, outgoing; };
/* `method` is 0 in a frame of content, and otherwise `payload` is the method's fields. */
struct frame { int type; count method; const uint8_t *payload; size_t length; };

static _Noreturn void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    exit(1);
}

static inline count load(const uint8_t *from, int width) {
    count value = 0;
#pragma GCC unroll 8
    for (int i = 0; i < width; i++) value = value << 8 | from[i];
    return value;
}

/* Each `store` returns the place after what it stored. */
static inline uint8_t *store(uint8_t *to, int width, count value) {
#pragma GCC unroll 8
    for (int i = 0; i < width; i++) to[i] = value >> 8 * (width - 1 - i);
    return to + width;
}

static inline uint8_t *store_bytes(uint8_t *to, const void *bytes, size_t length) {
    return (uint8_t *)memcpy(to, bytes, length) + length;
}

static inline uint8_t *store_text(uint8_t *to, const char *text) {
    return store_bytes(store(to, 1, strlen(text)), text, strlen(text));
}

static uint8_t *room_for(struct buffer *buffer, size_t length) {
    if (buffer->stop + length > buffer->capacity) {
        buffer->capacity = 2 * (buffer->stop + length);
        if (!(buffer->bytes = realloc(buffer->bytes, buffer->capacity))) fail("out of memory");
    }
    return buffer->bytes + buffer->stop;
}

/* Sending. Store a payload from where `begin_frame` says, and tell `end_frame` where it ends. */

static inline uint8_t *begin_frame(struct link *link, int type, int channel) {
    uint8_t *frame = room_for(&link->outgoing, FRAME_MAX);
    return store(store(frame, 1, type), 2, channel) + 4;
}

static inline uint8_t *begin_method(struct link *link, count method) {
    bool is_the_connections = method >> 16 == CONNECTION_START >> 16;
    return store(begin_frame(link, METHOD_FRAME, !is_the_connections), 4, method);
}

static inline void end_frame(struct link *link, uint8_t *end) {
    uint8_t *frame = link->outgoing.bytes + link->outgoing.stop;
    store(frame + 3, 4, end - frame - FRAME_HEAD);
    link->outgoing.stop += store(end, 1, FRAME_END) - frame;
}

static bool would_block(struct link *link, int result) {
    if (!link->tls) return result < 0 && errno == EAGAIN;
    int error = SSL_get_error(link->tls, result);
    return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
}

/* Write what the socket will take, and say whether that was everything. */
static bool send_pending(struct link *link) {
    struct buffer *out = &link->outgoing;
    while (out->start < out->stop) {
        const uint8_t *from = out->bytes + out->start;
        size_t length = out->stop - out->start;
        int sent = link->tls ? SSL_write(link->tls, from, length)
                             : send(link->socket, from, length, 0);
        if (sent <= 0 && would_block(link, sent)) return false;
        if (sent <= 0) fail("cannot write to the broker: %s", strerror(errno));
        out->start += sent;
    }
    out->start = out->stop = 0;
    return true;
}

/* Receiving */

/* Read what has come. False means that the broker has hung up. */
static bool receive(struct link *link) {
    struct buffer *in = &link->incoming;
    if (in->start) memmove(in->bytes, in->bytes + in->start, in->stop -= in->start);
    in->start = 0;
    size_t before = in->stop;
    do { /* TLS gives one record at a time, and the socket does not show those that it holds */
        uint8_t *to = room_for(in, READ_SIZE);
        int got = link->tls ? SSL_read(link->tls, to, READ_SIZE)
                            : recv(link->socket, to, READ_SIZE, 0);
        if (got <= 0) return in->stop > before || would_block(link, got);
        in->stop += got;
    } while (link->tls && SSL_has_pending(link->tls));
    return true;
}

static inline bool next_frame(struct link *link, struct frame *frame) {
    struct buffer *in = &link->incoming;
    if (in->stop - in->start < FRAME_HEAD) return false;
    const uint8_t *head = in->bytes + in->start, *payload = head + FRAME_HEAD;
    size_t length = load(head + 3, 4);
    if (in->stop - in->start <= FRAME_HEAD + length) return false;
    if (payload[length] != FRAME_END) fail("a frame does not end where it says");
    in->start += FRAME_HEAD + length + 1;
    *frame = (struct frame){head[0], 0, payload, length};
    if (frame->type == METHOD_FRAME)
        *frame = (struct frame){METHOD_FRAME, load(payload, 4), payload + 4, length - 4};
    if (frame->method == CHANNEL_CLOSE || frame->method == CONNECTION_CLOSE)
        fail("the broker closed with %llu %.*s", load(payload + 4, 2), payload[6], payload + 7);
    return true;
}

/* Opening and closing, which wait for each answer */

static void await_method(struct link *link, count method) {
    for (struct frame frame;;) {
        bool is_sent = send_pending(link);
        while (next_frame(link, &frame)) {
            if (frame.method == method) return;
            if (frame.method == BASIC_DELIVER) fail("a delivery came that was not due");
        }
        struct pollfd ready = {link->socket, is_sent ? POLLIN : POLLIN | POLLOUT, 0};
        if (poll(&ready, 1, PATIENCE_MS) == 0 || !receive(link))
            fail("the broker did not send method %llu.%llu", method >> 16, method & 0xFFFF);
    }
}

/* Send a method whose fields are all zero, and wait for its reply. */
static void call_with_zeros(struct link *link, count method, int zeros) {
    end_frame(link, store(begin_method(link, method), zeros, 0));
    await_method(link, method + 1);
}

/* Every broker gets the same version and cipher. Its certificate is not checked. */
static void start_tls(struct link *link) {
    link->tls = SSL_new(SSL_CTX_new(TLS_client_method()));
    SSL_set_min_proto_version(link->tls, TLS1_3_VERSION);
    SSL_set_ciphersuites(link->tls, "TLS_AES_256_GCM_SHA384");
    SSL_set_mode(link->tls, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    SSL_set_read_ahead(link->tls, true);
    SSL_set_default_read_buffer_len(link->tls, READ_SIZE);
    SSL_set_fd(link->tls, link->socket);
    if (SSL_connect(link->tls) != 1) fail("the TLS handshake failed");
}

/* Log in as guest, and open channel 1. */
static void open_link(struct link *link, int port, bool tls) {
    struct sockaddr_in broker = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    link->socket = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(link->socket, (struct sockaddr *)&broker, sizeof broker))
        fail("cannot connect to port %d: %s", port, strerror(errno));
    setsockopt(link->socket, IPPROTO_TCP, TCP_NODELAY, &(int){true}, sizeof(int));
    if (tls) start_tls(link);
    fcntl(link->socket, F_SETFL, O_NONBLOCK);

    store_bytes(room_for(&link->outgoing, 8), "AMQP\0\0\x09\x01", 8);
    link->outgoing.stop = 8;
    await_method(link, CONNECTION_START);
    uint8_t *at = store_text(store(begin_method(link, CONNECTION_START + 1), 4, 0), "PLAIN");
    end_frame(link, store_text(store_bytes(store(at, 4, 12), "\0guest\0guest", 12), "en_US"));
    await_method(link, CONNECTION_TUNE);
    at = store(begin_method(link, CONNECTION_TUNE + 1), 2, 1);
    end_frame(link, store(store(at, 4, FRAME_MAX), 2, 0)); /* no heartbeats */
    end_frame(link, store(store_text(begin_method(link, CONNECTION_OPEN), "/"), 2, 0));
    await_method(link, CONNECTION_OPEN + 1);
    call_with_zeros(link, CHANNEL_OPEN, 1);
}

/* Closing the channel first puts whatever is unacked back in its queue, where it can be counted. */
static void close_link(struct link *link) {
    call_with_zeros(link, CHANNEL_CLOSE, 7);
    call_with_zeros(link, CONNECTION_CLOSE, 7);
}
