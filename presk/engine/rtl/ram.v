// A RAM in the form that synthesis tools map to their own blocks. Amaranth's would list every word.
module presk_ram #(parameter WIDTH = 1, DEPTH = 2, REGISTERED = 1) (
  input clk,
  input write,
  input [$clog2(DEPTH)-1:0] write_address,
  input [WIDTH-1:0] write_data,
  input read,
  input [$clog2(DEPTH)-1:0] read_address,
  output [WIDTH-1:0] read_data
);
  reg [WIDTH-1:0] words [0:DEPTH-1];
  always @(posedge clk) if (write) words[write_address] <= write_data;
  generate
    if (REGISTERED) begin : clocked
      reg [WIDTH-1:0] word;
      always @(posedge clk) if (read) word <= words[read_address];
      assign read_data = word;
    end else begin : direct
      assign read_data = words[read_address];
    end
  endgenerate
endmodule
