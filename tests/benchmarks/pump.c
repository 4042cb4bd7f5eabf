/* The per-message loop of driver.py, in C so that the broker is what gets measured.
 *
 * The body of message n is the number n followed by a fixed pattern, so every delivery is checked
 * for its place in line and byte for byte. So are the key and the properties of real traffic.
 * It prints the seconds that passed, and the CPU seconds that it and the broker used in them.
 */
#include <signal.h>
#include <sys/epoll.h>
#include <time.h>

#include "link.h"
#include "traffic.h"

#define BODY_PER_FRAME (FRAME_MAX - FRAME_HEAD - 1)
#define SERIAL 8             /* bytes of a body that hold its number */
#define WRITE_SIZE (1 << 20) /* a batch is cut short once it is this large */
#define MOST_PROPERTIES 256

/* A connection that publishes or consumes. */
struct client {
    struct link link;
    bool awaits_room;
    /* Every message up to `confirmed` is. `early` is a ring that marks those beyond. */
    count published, confirmed, delivered;
    bool *early;
    struct {
        count tag, queue, number, filled, properties_length;
        uint8_t key[256], properties[MOST_PROPERTIES];
    } arriving;
};

/* The job. Publisher p sends the numbers p, p + streams, and so on, in turn to a `span` of the
 * queues, or with `copies` above 1 to them all. Queue q has the consumer tag q. The clocks start
 * once `lead_in` further messages have gone through.
 */
static count port, tls, broker_pid, publishers, consumers;
static count lead_in, messages, size, window, batch, delivery_mode, real, copies, keys;
static count queues, streams, span;
static char *exchange, *key_format, **queue_names;
static uint8_t *pattern;

/* How far it has come. `due` has the next number for each queue. */
static struct client *clients; /* the publishers, and then the consumers */
static count published, confirmed, delivered, *due;
static int watcher;

static count smaller(count a, count b) { return a < b ? a : b; }

static void *allocate(size_t items, size_t each) {
    void *memory = calloc(items, each);
    if (!memory) fail("out of memory");
    return memory;
}

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline count queue_of(count number) {
    return queues == 1 ? 0 : number % streams * span + number / streams % span;
}

/* Publishing */

static uint8_t *store_key(uint8_t *to, count number) {
    static char key[256];
    if (real) return store_real_key(to, queue_names[queue_of(number)], number);
    if (keys > 1 || number == 0) snprintf(key, sizeof key, key_format, number % keys, number);
    return store_text(to, key);
}

static void add_message(struct link *link, count number) {
    uint8_t *at = store_text(store(begin_method(link, BASIC_PUBLISH), 2, 0), exchange);
    end_frame(link, store(store_key(at, number), 1, 0));

    at = store(store(begin_frame(link, HEADER_FRAME, 1), 4, 60 << 16), 8, size);
    end_frame(link, real ? store_real_properties(at, delivery_mode, number)
                         : store(store(at, 2, DELIVERY_MODE), 1, delivery_mode));

    for (count offset = 0; offset < size; offset += BODY_PER_FRAME) {
        at = begin_frame(link, BODY_FRAME, 1);
        end_frame(link, store_bytes(at, pattern + offset, smaller(size - offset, BODY_PER_FRAME)));
        if (offset == 0) store(at, SERIAL, number);
    }
}

static bool flush(struct client *client) {
    bool is_sent = send_pending(&client->link);
    if (client->awaits_room == is_sent) {
        client->awaits_room = !is_sent;
        struct epoll_event wanted = {is_sent ? EPOLLIN : EPOLLIN | EPOLLOUT, {client}};
        epoll_ctl(watcher, EPOLL_CTL_MOD, client->link.socket, &wanted);
    }
    return is_sent;
}

static void fill_window(struct client *publisher) {
    count done = publisher->confirmed;
    if (consumers) done = smaller(done, publisher->delivered / copies);
    count room = smaller(done + window - publisher->published, messages - published);
    while (room && !publisher->awaits_room) {
        for (count i = 0; i < batch && room && publisher->link.outgoing.stop < WRITE_SIZE; i++) {
            add_message(&publisher->link, publisher->published++ * streams + (publisher - clients));
            published++, room--;
        }
        flush(publisher);
    }
}

static void on_confirm(struct client *publisher, count tag, bool multiple) {
    if (tag < 1 || tag > publisher->published)
        fail("confirm %llu came after %llu publishes", tag, publisher->published);
    if (tag > publisher->confirmed) publisher->early[tag % window] = true;
    for (;; publisher->confirmed++, confirmed++) {
        bool *next = &publisher->early[(publisher->confirmed + 1) % window];
        if (!*next && !(multiple && publisher->confirmed < tag)) return;
        *next = false;
    }
}

/* Consuming */

static void on_deliver(struct client *consumer, const uint8_t *fields) {
    count queue = 0;
    for (int i = 1; i <= fields[0]; i++) queue = queue * 10 + (fields[i] - '0');
    if (queue >= queues) fail("a delivery came for an unknown consumer");
    const uint8_t *tag = fields + 1 + fields[0], *source = tag + 9, *key = source + 1 + source[0];
    consumer->arriving.queue = queue;
    consumer->arriving.tag = load(tag, 8);
    memcpy(consumer->arriving.key, key, 1 + key[0]);
}

static void on_header(struct client *consumer, const uint8_t *payload, size_t length) {
    if (load(payload + 4, 8) != size)
        fail("a body has %llu bytes, not %llu", load(payload + 4, 8), size);
    consumer->arriving.properties_length = length - 12;
    memcpy(consumer->arriving.properties, payload + 12, smaller(length - 12, MOST_PROPERTIES));
    consumer->arriving.filled = 0;
}

static void check_place(struct client *consumer, count number) {
    count *expected = &due[consumer->arriving.queue];
    if (number != *expected) fail("message %llu came where %llu was due", number, *expected);
    *expected += copies == 1 ? queues : 1;
    consumer->arriving.number = number;
    if (!real) return;
    uint8_t sent[512];
    if (memcmp(sent, consumer->arriving.key, store_key(sent, number) - sent))
        fail("message %llu has another key", number);
    size_t length = store_real_properties(sent, delivery_mode, number) - sent;
    if (length != consumer->arriving.properties_length ||
        memcmp(sent, consumer->arriving.properties, length))
        fail("message %llu has other properties", number);
}

static void on_body(struct client *consumer, const uint8_t *payload, size_t length) {
    count filled = consumer->arriving.filled, skip = filled == 0 ? SERIAL : 0;
    if (length < skip || filled + length > size) fail("a body frame has the wrong size");
    if (filled == 0) check_place(consumer, load(payload, SERIAL));
    if (memcmp(payload + skip, pattern + filled + skip, length - skip))
        fail("message %llu is damaged", consumer->arriving.number);
    if ((consumer->arriving.filled += length) < size) return;
    delivered++;
    clients[consumer->arriving.number % streams].delivered++;
    uint8_t *at = begin_method(&consumer->link, BASIC_ACK);
    end_frame(&consumer->link, store(store(at, 8, consumer->arriving.tag), 1, 0));
}

/* The run */

static bool is_finished(void) {
    return (!publishers || confirmed == messages) && (!consumers || delivered == messages * copies);
}

static _Noreturn void give_up(const char *why) {
    fail("%s after %llu confirms and %llu deliveries", why, confirmed, delivered);
}

static void serve(struct client *client) {
    for (struct frame frame; !is_finished() && next_frame(&client->link, &frame);) {
        const uint8_t *payload = frame.payload;
        if (frame.type == HEADER_FRAME) on_header(client, payload, frame.length);
        else if (frame.type == BODY_FRAME) on_body(client, payload, frame.length);
        else if (frame.method == BASIC_DELIVER) on_deliver(client, payload);
        else if (frame.method == BASIC_ACK) on_confirm(client, load(payload, 8), payload[8] & 1);
        else if (frame.method == BASIC_NACK || frame.method == BASIC_RETURN)
            fail("the broker refused a message");
    }
    flush(client);
}

static void run(void) {
    for (count i = 0; i < consumers; i++) serve(&clients[publishers + i]); /* a backlog's first */
    while (!is_finished()) {
        for (count i = 0; i < publishers; i++) fill_window(&clients[i]);
        struct epoll_event ready[256];
        int number = epoll_wait(watcher, ready, 256, PATIENCE_MS);
        if (number == 0) give_up("nothing more came");
        for (int i = 0; i < number; i++) {
            struct client *client = ready[i].data.ptr;
            if (ready[i].events & ~EPOLLOUT && !receive(&client->link))
                give_up("the broker hung up");
            serve(client);
        }
    }
}

/* Consume from every `consumers`th queue. Only the last request is answered. */
static void start_consuming(struct link *link, count first) {
    enum { NO_WAIT = 1 << 3 };
    end_frame(link, store(store(store(begin_method(link, BASIC_QOS), 4, 0), 2, window), 1, 0));
    await_method(link, BASIC_QOS + 1);
    for (count queue = first; queue < queues; queue += consumers) {
        char tag[24];
        snprintf(tag, sizeof tag, "%llu", queue);
        uint8_t *at = store(begin_method(link, BASIC_CONSUME), 2, 0);
        at = store_text(store_text(at, queue_names[queue]), tag);
        end_frame(link, store(store(at, 1, queue + consumers < queues ? NO_WAIT : 0), 4, 0));
    }
    await_method(link, BASIC_CONSUME + 1);
}

static void prepare(void) {
    pattern = allocate(size, 1);
    for (count i = 0; i < size; i++) pattern[i] = i % 251;
    due = allocate(queues, sizeof *due);
    for (count n = 0; copies == 1 && n < queues; n++) due[queue_of(n)] = n;
    watcher = epoll_create1(0);
    clients = allocate(publishers + consumers, sizeof *clients);
    for (count i = 0; i < publishers + consumers; i++) {
        struct link *link = &clients[i].link;
        clients[i].early = allocate(window, sizeof(bool));
        open_link(link, port, tls);
        if (i < publishers) call_with_zeros(link, CONFIRM_SELECT, 1);
        else start_consuming(link, i - publishers);
        struct epoll_event wanted = {EPOLLIN, {&clients[i]}};
        epoll_ctl(watcher, EPOLL_CTL_ADD, link->socket, &wanted);
    }
}

int main(int argc, char **argv) {
    count *numbers[] = {&port, &tls, &broker_pid, &publishers, &consumers, &lead_in, &messages,
                        &size, &window, &batch, &delivery_mode, &real, &copies, &keys};
    int given = sizeof numbers / sizeof *numbers;
    if (argc < given + 4) fail("run this through driver.py");
    for (int i = 0; i < given; i++) *numbers[i] = strtoull(argv[1 + i], NULL, 10);
    exchange = argv[given + 1];
    key_format = argv[given + 2];
    queue_names = argv + given + 3;
    queues = argc - given - 3;
    streams = publishers ? publishers : 1;
    span = queues / streams;
    if (span * streams != queues) fail("every publisher needs the same number of queues");
    if (size < SERIAL) fail("a body needs %d bytes or more", SERIAL);
    signal(SIGPIPE, SIG_IGN);

    clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID, 0};
    if (broker_pid && clock_getcpuclockid(broker_pid, &clocks[2])) fail("no such broker");
    int timed = broker_pid ? 3 : 2;
    double before[3];
    count total = lead_in + messages;
    prepare();
    messages = lead_in;
    run();
    messages = total;
    for (int i = 0; i < timed; i++) before[i] = seconds_on(clocks[i]);
    run();
    for (int i = 0; i < timed; i++) printf("%f\n", seconds_on(clocks[i]) - before[i]);
    for (count i = 0; i < publishers + consumers; i++) close_link(&clients[i].link);
}
